"""The parts that a model is made of. Importing one loads neither PyMC nor numba."""
