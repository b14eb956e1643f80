"""Point estimates: the posterior's mode, or the maximum of a variational bound."""
