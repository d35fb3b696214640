# A small Llama with seeded weights: needs no network.
shape:
  model_type: llama
  hidden_size: 64
  intermediate_size: 176
  num_hidden_layers: 2
  num_attention_heads: 4
  num_key_value_heads: 2
  vocab_size: 260
  max_position_embeddings: 16384
