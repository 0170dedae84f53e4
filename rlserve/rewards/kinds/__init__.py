"""One module for each kind of reward. Its `load(argument, device)` gives a `Scorer`."""
