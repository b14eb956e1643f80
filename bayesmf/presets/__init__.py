"""The public models: small immutable descriptions, each a choice of the shared parts."""
