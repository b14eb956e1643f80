"""Ratings, their ids, readers and splits. Every check of input lives here."""

from bayesmf.data.ratings import Ratings, as_new_ratings, as_pairs, as_ratings
from bayesmf.data.reading import read_pairs, read_ratings
from bayesmf.data.sharded import ShardedRatings

__all__ = [
    "Ratings",
    "ShardedRatings",
    "as_new_ratings",
    "as_pairs",
    "as_ratings",
    "read_pairs",
    "read_ratings",
]
