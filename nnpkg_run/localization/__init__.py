"""Fault localization: finding the operator that makes two models differ.

A "layer" in this package is an intermediate tensor of a model, as in `--layers`.
"""
