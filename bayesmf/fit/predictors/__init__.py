"""The numbers inside each kind of fit, and the ratings that they expect."""
