"""Engines that fit a `Spec`: point fits by L-BFGS or SGD, and the Gibbs and NUTS samplers."""
