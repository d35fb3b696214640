# @package _global_
# LoRA on a model whose fp32 weights take 33 GB, with its reference and twin, on a GPU that is held to 24 GB.
defaults:
  - override /model: qwen3-8b
  - override /data: benchmark
memory_cap_gb: 24
step_tokens: 4096
data:
  max_length: 2048
select:
  memory_gb: 24
timing:
  steps: 1
