"""What is known of a row apart from its ratings, as a shift of its prior."""
