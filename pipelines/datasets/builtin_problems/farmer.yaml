# The largest rectangle with a given perimeter. 5 domains x 5 names x 2 orders x 4 values = 200 prompts.

# The sides are identified by position, so that even the names "length" and "width" can be swapped.
domains:
  field: >-
    A farmer has {param} = {meters} meters of fence for the whole perimeter of a rectangular field.
    Call its north side {length} and its east side {width}, with {length} > 0 and {width} > 0.
    What is the largest possible area {area}?
  garden: >-
    A gardener has {param} = {meters} meters of edging for the whole perimeter of a rectangular lawn.
    Call its front side {length} and its left side {width}, with {length} > 0 and {width} > 0.
    What is the largest possible area {area}?
  stage: >-
    A festival crew has {param} = {meters} meters of rope to mark the whole perimeter of a rectangular dance floor.
    Call its front edge {length} and its left edge {width}, with {length} > 0 and {width} > 0.
    What is the largest possible area {area}?
  pool: >-
    An architect can use {param} = {meters} meters of tiled border for the whole perimeter of a rectangular pool.
    Call its north side {length} and its east side {width}, with {length} > 0 and {width} > 0.
    What is the largest possible area {area}?
  mural: >-
    A painter has {param} = {meters} meters of tape to outline the whole perimeter of a rectangular mural.
    Call its bottom edge {length} and its left edge {width}, with {length} > 0 and {width} > 0.
    What is the largest possible area {area}?
ending: Show the equations briefly, then give the final answer.

names:
  - {length: x, width: y, area: A, param: P}
  - {length: L, width: W, area: A, param: P}
  - {length: u, width: v, area: S, param: C}
  - {length: side1, width: side2, area: A, param: P}
  - {length: length, width: width, area: A, param: P}
swap: [length, width]

values: [{meters: 60}, {meters: 100}, {meters: 80}, {meters: 120}]
gold: POWER(meters / 4, 2)
tolerance: 0.01

relations:
  # 2x + 2y = P, y = 30 - x and y = 30 - 15, but not 30 - 2x = 0.
  perimeter-eq:
    roles: [length, width, param]
    symbols: [x, y, l, w, L, W, a, b, P, perimeter]
    uses: sum
    linear: true
    nonzero: true
    unless: area-eq
  # A = xy, A = x(30 - x) and A = 15 * 15.
  area-eq:
    roles: area
    symbols: A
    uses: [sum, product, quotient, power]
    nonzero: true
  # x > 0, and A <= 225.
  bound:
    sign: inequality
    roles: [length, width, area]
    symbols: [x, y, l, w, L, W, A]
