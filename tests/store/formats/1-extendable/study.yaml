models: [model]
datasets:
  - {file: prompts.csv, prompt: prompt, gold: gold}
  - {file: prompts.csv, prompt: prompt, gold: gold, name: relabelled}
  - {problem: sum.yaml}
k: 8
max_new_tokens: 6
top_k: 2
layers: [1]
dtype: float32
