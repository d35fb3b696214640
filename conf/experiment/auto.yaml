# @package _global_
# Search for the fastest setup. Needs only model= and data=; search.minutes=N sets an allowance.
search:
  # Each move is tried on the leader so far. Those that usually buy most come first.
  moves:
    - [batching=packed]
    - [fusion=all]
    - [memory]
    - [kernels=liger-all]
    - [memory]
    - [attention=cudnn]
    - [compile=layers kernels=none]
    - [memory]
  budgets: [1k, 2k, 4k, 8k, 12k, 16k, 32k, 48k]
