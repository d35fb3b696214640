# The shape of Qwen3-30B-A3B, with seeded weights.
shape:
  model_type: qwen3_moe
  hidden_size: 2048
  moe_intermediate_size: 768
  num_experts: 128
  num_experts_per_tok: 8
  norm_topk_prob: true
  num_hidden_layers: 48
  num_attention_heads: 32
  num_key_value_heads: 4
  head_dim: 128
  vocab_size: 151936
  max_position_embeddings: 40960
  tie_word_embeddings: false
  rope_parameters: {rope_type: default, rope_theta: 1000000.0}
