"""Ratings, their ids, readers and splits. Every check of input lives here."""

from bayesmf.data.ratings import Ratings, as_new_ratings, as_pairs, as_ratings
from bayesmf.data.reading import read_pairs, read_ratings

__all__ = ["Ratings", "as_new_ratings", "as_pairs", "as_ratings", "read_pairs", "read_ratings"]
