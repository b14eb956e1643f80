"""How a rating arises from its pair's score, and how noisy it is."""
