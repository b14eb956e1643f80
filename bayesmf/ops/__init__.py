"""numba kernels, and the PyTensor Ops around them: the loops over ratings."""
