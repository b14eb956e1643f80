"""`Fit` and all that it can do. NumPy only: a loaded model needs neither PyMC nor a compiler."""
