"""A CPU bundle on Draftline's own CUDA kernels, which give the CPU's bits.

A program becomes launches, and the launches become one CUDA graph for each size of pass.
Everything that differs between passes is in a table on the device.
"""
