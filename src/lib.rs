//! Mamba kernels for AMD, NVIDIA and CPU.
