"""Engines that fit a `Spec`: MAP by L-BFGS or momentum SGD, and the Gibbs and NUTS samplers."""
