"""`doctor --gpu-test`: the CUDA kernels against the CPU's, and their speed, on random weights."""
