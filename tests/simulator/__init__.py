"""Runs the GPU kernels' sources on the host, behind test doubles of HIP and CUDA."""
