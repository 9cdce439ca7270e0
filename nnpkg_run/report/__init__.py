"""Results as text, JSON, CSV, JUnit XML and plots."""
