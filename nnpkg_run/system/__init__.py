"""Operating system services: worker processes, output and temporary files, resource limits and text formatting."""
