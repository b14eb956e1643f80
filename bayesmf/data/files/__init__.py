"""Readers. Each format becomes a frame of cells, indexed by line, that one path then checks."""
