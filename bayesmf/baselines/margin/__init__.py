"""Maximum-margin matrix factorization."""
