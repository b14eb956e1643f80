"""Summaries, diagnostics and ArviZ."""
