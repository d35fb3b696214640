# @package _global_
# The options that a search leaves out, each beside a tuned setup. Needs an 80 GB GPU, and the extra fp8.
defaults:
  - override /model: qwen3-4b
  - override /data: benchmark
step_tokens: 32768
baseline:
  budget: 16k
select:
  memory_gb: 72
timing:
  steps: 2
  rematch_seconds: 0
setups:
  tuned:
    use: [batching=packed, fusion=all, budget=12k, checkpointing=partial, kernels=liger-all, attention=cudnn]
  flex:
    use: [batching=packed, fusion=all, budget=12k, checkpointing=partial, kernels=liger-all, attention=flex]
  selective:
    use: [batching=packed, fusion=all, budget=12k, checkpointing=selective, kernels=liger]
  fp8:
    use: [batching=packed, fusion=all, budget=12k, checkpointing=partial, compile=layers, attention=cudnn, precision=fp8]
