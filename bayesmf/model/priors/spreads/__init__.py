"""The Gaussians, or mixtures of them, in which rows lie around their prior mean."""
