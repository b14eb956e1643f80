"""The sweep on sharded ratings, whose users' rows stay on the workers."""
