# The shape of GPT-2 (124M), with seeded weights. model=openai-community/gpt2 is the trained one.
shape:
  model_type: gpt2
  hidden_size: 768
  num_hidden_layers: 12
  num_attention_heads: 12
