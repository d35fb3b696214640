# @package _global_
# GPT-2 trained in full from token shards: which setups repeat themselves bit for bit, and at what cost?
defaults:
  - override /model: gpt2-124m
  - override /data: shards
  - override /adapter: full
timing:  # the question is not which is fastest
  heats: 1
  rematch_seconds: 20
setups:
  fp32:
    use: [precision=fp32]
  tf32:
    use: [precision=tf32]
  fp16:
    use: [precision=fp16]
  bf16:
    use: [precision=bf16]
  flash:
    use: [precision=bf16, attention=flash]
  compiled:
    use: [compile=layers]
hydra:
  sweeper:
    params:
      deterministic: true,false
on_cpu:
  - model.shape.hidden_size=24
  - model.shape.num_hidden_layers=2
  - model.shape.num_attention_heads=2
  - data.max_length=16
  - step_tokens=48
