"""Fitting the models of which items a user picks."""
