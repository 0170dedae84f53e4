"""How rlserve runs on Ray Serve."""
