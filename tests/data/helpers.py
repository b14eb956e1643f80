from bayesmf.data import Ratings


def rows(data):
    """The rows of ratings (without times) or of a frame, as tuples of Python values."""
    frame = data.to_frame().iloc[:, :3] if isinstance(data, Ratings) else data
    return list(frame.itertuples(index=False, name=None))


def withheld(ratings):
    users, items = ratings.withheld_user_index, ratings.withheld_item_index
    return list(zip(ratings.users[users], ratings.items[items], strict=True))
