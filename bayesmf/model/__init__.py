"""The parts that a model is made of: terms, priors, noise and a likelihood, each stated once."""
