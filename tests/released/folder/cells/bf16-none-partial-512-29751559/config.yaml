cell:
  id: bf16-none-partial-512-29751559
  roles:
  - candidate
  choice:
    setup:
      precision:
        dtype: bf16
        pure: false
        tf32: false
        fp8: false
      kernels:
        liger: []
        fla: false
        patch: null
      checkpointing:
        mode: partial
        threshold: 150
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
    options:
      precision: bf16
      kernels: none
      checkpointing: partial
      budget: '512'
      attention: sdpa
      batching: packed
      compile: none
      fusion: all
      parallel: none
      trainer: loop
    tweaks:
    - checkpointing.threshold=150
    name: null
    when: null
    point: 0
  timing:
    steps: 1
    passes: 2
    seconds: 0.0
    rematch_seconds: 0.0
    heats: 8
  after: null
  parent: null
  give_up_s: null
  contenders: []
  park: false
  host_gb: 0
prepared:
  id: 9e3bb37c8d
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
  model:
    stamp: cf1cbb66a638b486
    folder: null
    parameters: 10160
    layers: 1
    hidden: 16
    vocabulary: 260
    context: 2048
    takes_sdpa: true
    linear_attention: false
    experts: false
    autograd: true
    unit: tokens
  machine:
    kind: cpu
    device: Intel(R) Xeon(R) Processor
    memory_gb: 25.322295296
    capped: false
    gpus: []
    driver: null
    versions:
      sweeper: 0.1.0
      python: 3.11.7
      torch: 2.13.0+cpu
      transformers: 5.27.1
      peft: 0.22.0
      triton: 3.9.0
      liger-kernel: 0.8.7
    commit: null
  examples: 24a8157fa12ccafb
  lengths:
    mean: 132.375
    longest: 200
  notes:
  - 17 of 64 rows were truncated to 200 tokens.
  - The weights are random, which can hide faults that a pretrained model would show.
  preview:
  - 'bundled:sample.jsonl: JSONL, holding prompt/completion'
  - '64 rows: 51 to 200 tokens, median 120, 30% labelled'
  - "An example, with the loss on \u27E6this\u27E7: <s>Hugo has 81 maps. Hugo lends\
    \ 11. How many now?\\n\u27E670.</s>\u27E7"
cwd: /home/user/project
reference: reference-6d153ecc
attempt: 1
