format: 1
cell: fp32-none-partial-256-b5f345a6
overrides:
- precision=fp32
- kernels=none
- checkpointing=partial
- budget=256
- attention=sdpa
- batching=packed
- compile=none
- fusion=all
- graphs=none
- offload=none
- tiling=none
- parallel=none
- trainer=loop
tokens_per_s: 23008.9096470333
speedup: 1.889664390909651
peak_memory_gb: 0.659140608
device: AMD EPYC
device_kind: cpu
lengths:
  mean: 113.33333333333333
  longest: 300
setup:
  precision:
    dtype: fp32
    pure: false
    tf32: false
    fp8: false
  kernels:
    liger: []
    fla: false
    patch: null
  checkpointing:
    mode: partial
    threshold: null
  budget:
    tokens: 256
  attention:
    backend: sdpa
  batching:
    layout: packed
    size: 8
  compile:
    mode: none
  fusion:
    loss: true
    optimizer: true
    lora: fused
    triton: false
    casts: true
  graphs:
    kind: none
  offload:
    mode: none
  tiling:
    tokens: null
  parallel:
    strategy: none
    processes: 1
    reshard: true
    reduce_dtype: fp32
    offload: false
  trainer:
    kind: loop
  deterministic: false
  knobs: {}
  plugins: {}
workload:
  model:
    path: null
    revision: null
    trust_remote_code: false
    shape: {}
  data:
    path: null
    lengths: null
    max_length: null
    columns: {}
    subset: null
    split: train
  adapter:
    kind: lora
    rank: 2
    alpha: 8.0
    dropout: 0.0
    targets: []
    path: null
  optimizer:
    kind: adamw
    _target_: null
    args: {}
    lr: 1.0e-05
    weight_decay: 0.0
    clip: 1.0
  task:
    _target_: null
  command:
  - python
  - train.py
  opened_std: 0.002
  step_tokens: 2400
  seed: 0
  shrink: 1
  quantization:
    kind: none
    double: true
sources: {}
script:
  trainer: Trainer
  weights: 45e0bfce736ded1f
  trainable: 256
  precision:
    dtype: fp32
    pure: false
    tf32: false
    fp8: false
  trains_in_16_bits: false
  checkpointing: false
  batch_size: 8
  accumulation: 1
  processes: 1
  steps: 3
  step_tokens: 906.6666666666666
  largest_batch_tokens: 2400
  new_shapes: 0.3333333333333333
  loader_s: 0.000279118499975084
  loader_workers: 0
  own_step: null
  replays: false
  warnings: []
  survey_s: 14.654793404999964
  ranks: 1
left_out: {}
