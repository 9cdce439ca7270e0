"""Measure the time of whole inferences and of individual operators."""
