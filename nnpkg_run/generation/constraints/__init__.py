"""Inferring the values that a graph accepts for each input."""
