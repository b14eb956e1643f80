"""The public models: small immutable descriptions, each a preset over the shared parts."""
