"""Ranked lists, and how good they are."""
