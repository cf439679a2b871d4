"""Turns a checkpoint into an OGA model."""
