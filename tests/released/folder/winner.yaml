format: 1
cell: fp32-none-partial-512-319f1920
overrides:
- precision=fp32
- kernels=none
- checkpointing=partial
- budget=512
- attention=sdpa
- batching=packed
- compile=none
- fusion=all
- parallel=none
- trainer=loop
tokens_per_s: 40567.28737610071
speedup: 1
peak_memory_gb: 0.505495552
device: Intel(R) Xeon(R) Processor
device_kind: cpu
lengths:
  mean: 132.375
  longest: 200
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
    tokens: 512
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
  parallel:
    strategy: none
    processes: 1
  trainer:
    kind: loop
  deterministic: false
  knobs: {}
workload:
  model:
    path: null
    revision: null
    trust_remote_code: false
    shape:
      model_type: llama
      hidden_size: 16
      intermediate_size: 16
      num_hidden_layers: 1
      num_attention_heads: 2
      vocab_size: 260
  data:
    path: bundled:sample.jsonl
    lengths: null
    max_length: 200
    columns: {}
    subset: null
    split: train
  adapter:
    kind: lora
    rank: 2
    alpha: 64.0
    dropout: 0.0
    targets: []
  optimizer:
    kind: adamw
    _target_: null
    args: {}
    lr: 1.0e-05
    weight_decay: 0.0
    clip: 1.0
  task:
    _target_: null
  opened_std: 0.002
  step_tokens: 200
  seed: 0
  shrink: 1
