"""Compare actual tensors with expected ones: error metrics, tolerances and likely causes of a mismatch."""
