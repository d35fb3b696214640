"""Tensor functions, each beside its plain fp32 form. They know nothing of configs or models."""
