"""The priors and likelihoods that models are composed from, and the `Spec` that joins them."""
