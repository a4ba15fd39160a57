# The protocol of "Format-Specific Error Awareness Is Not Model-General", on the paper's two models.
# It needs a GPU with 24 GB. Llama is gated: accept its terms on the hub and run `hf auth login`.
# The statements follow the paper's recipe. They are not its files, so expect similar metrics, not equal ones.
models: [meta-llama/Llama-3.1-8B-Instruct, Qwen/Qwen2.5-7B-Instruct]
dtype: bfloat16

datasets:
  - builtin: arithmetic
  - builtin: capitals

instruction: Finish the statement by writing only a period.
# The paper does not say whether it used a chat template. Add `chat` to compare.
framings: [raw]
strip_period: true
positions: last
top_k: 50

seed: 42
analyses:
  - kind: token-probe
    tokens: 50
    test_share: 0.2
    folds: 5
    resamples: 2000
    # The paper's metrics are the rows single-split-auc and single-split-gap.
    intervals: percentile
