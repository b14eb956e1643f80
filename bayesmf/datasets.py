"""Ratings to try models on."""

from bayesmf.data.simulation import simulate

__all__ = ["simulate"]
