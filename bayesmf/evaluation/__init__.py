"""Comparing, cross-validating and blending."""
