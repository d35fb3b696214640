# Every key, with its type and default, is in sweeper/config.py or sweeper/options/.
defaults:
  - schema
  - _self_
  - model: tiny
  - data: sample
  - adapter: lora
  - quantization: none
  - optimizer: adamw
  - precision: auto
  - kernels: none
  - checkpointing: full
  - budget: auto
  - attention: auto
  - batching: padded
  - prefix: none
  - compile: none
  - fusion: none
  - graphs: none
  - generation: none
  - offload: none
  - tiling: none
  - parallel: none
  - trainer: loop
  - launcher: local
  - tracker: none

hydra:
  sweep:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}
