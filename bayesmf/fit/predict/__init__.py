"""Predictions for the user's own ids, and their errors."""
