"""The prior on a block of rows: a spread around a sum of means."""
