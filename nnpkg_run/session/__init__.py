"""Running a model or a package in the current process, and reading its intermediate tensors."""
