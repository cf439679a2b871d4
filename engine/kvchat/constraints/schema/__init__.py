"""Reads a JSON Schema, compiles it to a grammar, and validates values against it."""
