"""Generating random inputs that are valid for a graph."""
