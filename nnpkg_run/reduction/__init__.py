"""Reducing a failing model to a minimal subgraph that fails in the same way."""
