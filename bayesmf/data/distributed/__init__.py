"""Ratings that stay on the workers of a Dask cluster, in a part for each run of users."""
