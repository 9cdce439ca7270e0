"""Running samples through a model: their inputs, coverage, checks and dumps."""
