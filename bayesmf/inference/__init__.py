"""The engines that fit a `Model`, and the driver that selects one, runs an engine and checks it."""
