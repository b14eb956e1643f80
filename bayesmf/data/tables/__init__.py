"""From a table or a matrix of any library to checked arrays, naming the place of a bad value."""
