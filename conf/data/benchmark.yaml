# Synthetic ids in 131 examples of 112 to 9,654 tokens.
lengths: bundled:benchmark.csv
