# @package _global_
# Search for the fastest setup. Needs only model= and data=; search.minutes=N sets an allowance.
timing:
  steps: 2  # enough to search by, as close leaders are re-timed. On a GPU, a model of over 1B weights gets half as many.
search:
  # Each move is tried on the leader so far. Those that usually buy most come first.
  # A move's later alternatives are tried only if the earlier ones cannot run, or are not equivalent.
  moves:
    - - batching=packed
      - batching=packed attention=sdpa  # cards before Ampere have no flash attention
    - - fusion=triton
      - fusion=all  # on a CPU, or where our kernels do not fit the model
      - fusion=triton fusion.loss=false  # a patch with a loss of its own
      - fusion=all fusion.loss=false
      - fusion=triton fusion.optimizer=false  # an optimizer with no fused form
      - fusion=all fusion.optimizer=false
      - fusion=optimizer  # a task of the user's own
    - [memory]
    - [prefix=shared]  # if the examples begin alike
    - [generation=graphs]  # if the trainer generates
    # On a GPU, a profile of the leader orders the moves from here on, and skips those that have nothing to gain.
    - [graphs=cuda, graphs=cuda attention=flash]
    - [kernels=liger-all, kernels=liger]
    - [memory]
    - [attention=cudnn, attention=triton]  # cuDNN cannot run if every example is short, nor under graphs
    - [attention=cudnn graphs=none]  # a cell of its own only if the leader has graphs
    - [fusion.channels_last=true]  # for convolutions
    - [plugins]  # each option of the user's own groups
    - [compile=layers kernels=none, compile=layers kernels=none fusion=all, compile=model]
    - [memory]
  # While a setup is over the memory limit, the move `memory` adds these up. Those that cost least speed come first.
  savers:
    - [precision.copies=false]  # only for a script with frozen fp32 weights
    - [offload=activations]
    - [tiling=mlp]
    - [kernels=liger-all, kernels=liger]
    - [tiling=mlp tiling.tokens=1024]
    - [offload=all, offload=optimizer]
  budgets: [1k, 2k, 4k, 8k, 12k, 16k, 32k, 48k]
