"""Makes each scenario a test."""
