# When a model gets a word problem wrong, does it represent the problem's variables and relations any worse?
# Run it with: layertap run concept-probing.yaml
# It aims at 60 matched pairs a problem, which takes an hour or two on two cores that compute in bfloat16.

# Hub ids or directories. Comparing model sizes needs two.
models: [HuggingFaceTB/SmolLM2-1.7B-Instruct]

# 80 of each problem's 200 prompts: all names and role orders, and the first few domains and values.
datasets:
  - {problem: farmer, domains: 4, values: 2}
  - {problem: ball, domains: 4, values: 4}
  # Your own problem:
  # - {problem: tank.yaml}

temperature: 0.7
top_p: 0.95
max_new_tokens: 512
# Draw two samples of a prompt at a time, until it has a correct and an incorrect one or k in all.
until_pair: true
min_samples: 2
k: 6

seed: 42
analyses:
  - kind: concept-probes
    # diverged: the tokens after a pair's samples diverge. all: the paper's choice.
    tokens: diverged
    # The minimum difference between correct and incorrect samples that supports a failure hypothesis.
    margin: 0.05
    resamples: 2000
  # These locate the layer at which the wrong answer arises. patch runs the model again.
  # - kind: lens
  # - kind: patch
  # - kind: sae
