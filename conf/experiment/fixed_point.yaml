# @package _global_
# How fast does an equilibrium model relax, and does its gradient estimate still point the right way?
defaults:
  - override /budget: 48k
task:
  _target_: sweeper.examples.fixed_point.FixedPoint
  width: 1024
  iterations: 200
  nudge: 0.1
step_tokens: 19200  # 32 examples
check:
  min_cosine: 0.99
baseline:
  precision: fp32
  budget: 48k
setups:
  eager:
    use: [precision=fp32]
  compiled:
    use: [precision=fp32, compile=layers]
  tf32:
    use: [precision=tf32]
  bf16:
    use: [precision=bf16]
controls:
  drowned:  # a contrast this faint is smaller than bf16's rounding
    use: [precision=bf16, task.nudge=1e-4]
on_cpu: [task.width=64]
