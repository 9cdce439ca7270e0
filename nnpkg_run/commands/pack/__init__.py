"""The `pack` command."""
