"""Models of which items a user picks, whatever they then think of them."""
