# The shape of Qwen3-32B, with seeded weights.
shape:
  model_type: qwen3
  hidden_size: 5120
  intermediate_size: 25600
  num_hidden_layers: 64
  num_attention_heads: 64
  num_key_value_heads: 8
  head_dim: 128
  vocab_size: 151936
  max_position_embeddings: 40960
  tie_word_embeddings: false
  rope_parameters: {rope_type: default, rope_theta: 1000000.0}
