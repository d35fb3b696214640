# @package _global_
# Does compilation keep a looped model's loss and gradient? And what do eight loops on the longest examples need?
task:
  _target_: sweeper.examples.compile_check.CompileCheck
  width: 256
  depth: 4
  loops: 2
  typical_length: 600
  longest: null
opened_std: 0.1  # opens the gate
step_tokens: 32768
check:
  exclude: ["*embed_tokens*"]
baseline:
  precision: bf16
  budget: 16k
timing:  # the question is not which is fastest
  steps: 1
  heats: 1
  rematch_seconds: 20
setups:
  eager:
    use: [precision=bf16, budget=16k]
  compiled:
    use: [precision=bf16, budget=16k, compile=layers]
  at_32k:
    use: [precision=bf16, budget=32k, task.loops=8, task.longest=32, step_tokens=81920]
  at_48k:
    use: [precision=bf16, budget=48k, task.loops=8, task.longest=32, step_tokens=81920]
on_cpu: [shrink=64, task.typical_length=10, task.width=64, task.depth=2]
