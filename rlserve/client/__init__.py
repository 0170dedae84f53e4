"""What a trainer or an evaluator calls. `rlserve` itself exports the public names."""
