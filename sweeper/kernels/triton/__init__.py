"""Our own Triton kernels. All but attention also run in fp32, so a twin checks the kernels themselves.

Tile sizes are fixed, from measurements on an H100: no cell waits for autotuning.
"""
