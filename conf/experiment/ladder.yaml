# @package _global_
# The classic study: what Liger buys, what checkpointing less buys, and both. Add shrink=64 for a smoke test.
step_tokens: 32768
baseline:
  budget: 16k
select:
  memory_gb: 72
setups:
  A:
    use: [kernels=none, checkpointing=full, budget=16k]
  B:
    use: [kernels=liger, checkpointing=full, budget=16k]
  C:
    use: [kernels=none, checkpointing=above, budget=8k]
  D:
    use: [kernels=liger, checkpointing=above, budget=8k]
  E:
    use: [kernels=liger, checkpointing=above, budget=12k]
    when: {equivalent: D, peak_under_gb: 48}
