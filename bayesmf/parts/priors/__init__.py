"""Priors on a block of rows, one a file. `Prior` says what a new one has to provide."""
