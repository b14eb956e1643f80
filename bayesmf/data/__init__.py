"""Ratings, their ids, readers and splits. Every check of input lives here."""

from bayesmf.data.ratings import Ratings, ShardedRatings, as_new_ratings, as_pairs, as_ratings
from bayesmf.data.read import read_features, read_pairs, read_ratings

__all__ = [
    "Ratings",
    "ShardedRatings",
    "as_new_ratings",
    "as_pairs",
    "as_ratings",
    "read_features",
    "read_pairs",
    "read_ratings",
]
