# The shape of Qwen3-0.6B, with seeded weights.
shape:
  model_type: qwen3
  hidden_size: 1024
  intermediate_size: 3072
  num_hidden_layers: 28
  num_attention_heads: 16
  num_key_value_heads: 8
  head_dim: 128
  vocab_size: 151936
  max_position_embeddings: 40960
  tie_word_embeddings: true
  rope_parameters: {rope_type: default, rope_theta: 1000000.0}
