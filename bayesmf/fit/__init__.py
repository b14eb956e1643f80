"""What a model returns. Nothing here imports PyMC or numba."""
