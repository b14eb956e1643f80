"""Matrix factorization whose items' prior means are read from their descriptions."""
