"""Our own Triton kernels. They take any float dtype and compute in fp32, so a twin checks the kernels themselves.

Tile sizes are fixed, from measurements on an H100: no cell waits for autotuning.
"""
