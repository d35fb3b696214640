# Synthetic ids in 192 examples of 120 to 380 tokens.
lengths: bundled:short.csv
