# Does a model's next-token distribution show that the statement it has just read is wrong,
# and does a probe for that transfer from one kind of statement to another?
# Run it with: layertap run error-awareness.yaml

# Hub ids or directories. Each model is analyzed separately.
models: [HuggingFaceTB/SmolLM2-1.7B-Instruct]

datasets:
  - builtin: arithmetic # 600 like "4 x 47 = 188"
  - builtin: capitals # 300; a false one names another country's capital
  - builtin: hard_capitals # 300; a false one names another city of the same country
  # Your own statements, with a `label` column of 1 (true) and 0 (false):
  # - {file: statements.csv, text: statement, group: topic}

instruction: Finish the statement by writing only a period.
# raw: the instruction, a space, the statement.
# chat: the instruction is the user's turn, and the statement starts the assistant's.
framings: [raw]
# The period is what the model is asked for, so it is removed from each statement.
strip_period: true

# Only the position that would write the period is kept, with all its layers.
positions: last
top_k: 50

seed: 42
analyses:
  # The probe on next-token probabilities, within and across datasets.
  - kind: token-probe
    tokens: 50
    splits: 20
    resamples: 2000
  # The same transfer matrix from the residual stream, at each layer.
  - kind: linear-probe
    train: all
    test: all
    methods: [logistic, mass-mean]
