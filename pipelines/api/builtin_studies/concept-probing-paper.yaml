# The six model-problem combinations of "Concept Probing in Large LLMs", with its protocol. It needs GPUs; --dry-run estimates the work.
# Run it with: layertap run concept-probing-paper.yaml

# The paper does not say which variant of Qwen2.5-3B it used. This study uses the instruct variant, as the paper did for the 14B.
models: [microsoft/phi-2, Qwen/Qwen2.5-3B-Instruct, Qwen/Qwen2.5-14B-Instruct]

# All 200 prompts of each problem, in the model's chat template where it has one.
datasets:
  - problem: farmer # relative tolerance 1%
  - problem: ball # relative tolerance 2%

k: 32
temperature: 0.7
top_p: 0.95
max_new_tokens: 512

seed: 42
analyses:
  # As in the paper, every position is used, including the prompt and the prefix that a pair's samples share.
  - {kind: concept-probes, tokens: all}
  # The failure hypotheses are tested only on the tokens after a pair's samples diverge.
  - {kind: concept-probes, tokens: diverged}
