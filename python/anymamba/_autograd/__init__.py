"""The gradients of the operators, as torch autograd functions."""
