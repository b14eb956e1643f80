"""The terms that add up to a pair's score."""
