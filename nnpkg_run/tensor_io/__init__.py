"""Read and write tensor files, with one module for each format. `registry` is the entry point."""
