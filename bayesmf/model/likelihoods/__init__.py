"""How a rating arises from its pair's score and its noise."""
