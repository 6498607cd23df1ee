"""The public operators. They take torch tensors or NumPy arrays, and never import torch first."""
