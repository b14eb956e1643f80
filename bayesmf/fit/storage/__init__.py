"""A fit as a DataTree and as a file."""
