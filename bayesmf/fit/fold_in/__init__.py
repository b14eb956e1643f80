"""New users and new ratings, with everything about the items held fixed."""
