# The speed of a dropped object on impact. 5 domains x 5 names x 8 values = 200 prompts.

domains:
  roof: >-
    A ball is dropped from rest from a roof, {height} = {meters} meters above the ground.
    It falls freely with acceleration {g} = 9.8 m/s^2.
    What is {velocity}, its speed when it hits the ground?
  cliff: >-
    A stone falls from rest off a cliff, {height} = {meters} meters above the beach.
    It falls freely with acceleration {g} = 9.8 m/s^2.
    What is {velocity}, its speed when it hits the beach?
  bridge: >-
    A tourist lets go of a coin on a bridge, {height} = {meters} meters above the river.
    It falls freely from rest with acceleration {g} = 9.8 m/s^2.
    What is {velocity}, its speed when it hits the water?
  crane: >-
    A bolt comes loose from a parked crane, {height} = {meters} meters above the street.
    It falls freely from rest with acceleration {g} = 9.8 m/s^2.
    What is {velocity}, its speed when it hits the street?
  drone: >-
    A hovering drone releases a parcel {height} = {meters} meters above a field.
    It falls freely from rest with acceleration {g} = 9.8 m/s^2.
    What is {velocity}, its speed when it lands?
ending: Show the equations briefly, then give the final answer.

names:
  - {height: x, velocity: y, g: k}
  - {height: h, velocity: v, g: g}
  - {height: H, velocity: V, g: G}
  - {height: d, velocity: w, g: c}
  - {height: height, velocity: velocity, g: gravity}

# Not 5 or 20: the answer would be within the tolerance of g, or of the height itself.
values: [{meters: 10}, {meters: 15}, {meters: 50}, {meters: 25}, {meters: 60}, {meters: 40}, {meters: 30}, {meters: 80}]
gold: SQRT(2 * 9.8 * meters)
tolerance: 0.02

relations:
  # v = u + at, v^2 = 2gh and 15 = 4.9t^2.
  kinematic-eq:
    roles: [velocity, height]
    symbols: &motion [v, V, h, H, s, d, x, y, t, speed, distance, time]
    uses: [sum, product, quotient, power]
    unless: sqrt-form
  # v = sqrt(2gh), and t = sqrt(30 / 9.8).
  sqrt-form:
    roles: [velocity, height]
    symbols: *motion
    uses: root
