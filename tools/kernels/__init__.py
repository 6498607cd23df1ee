"""Compiles the GPU kernels and keeps the shipped packs: `python -m tools.kernels --help`."""
