"""All that knows of Dask. It is imported only once a client or a Dask table is given."""
