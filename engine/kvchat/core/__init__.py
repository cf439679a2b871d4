"""Plain values that every other folder uses. Nothing here needs a model."""
