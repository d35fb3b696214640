"""Tensor functions, each beside its plain fp32 form. They know nothing of configs or models."""

# cuDNN attention is 1.6x as fast as flash on a long sequence, but takes one sequence per call: its ragged form gives
# wrong gradients in torch 2.11. So it gets only long ones. The search reads this too, and imports no torch.
CUDNN_SHORTEST = 2048
