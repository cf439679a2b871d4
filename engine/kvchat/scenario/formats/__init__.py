"""Reads scenario files: kvchat's own, and other tools' conversations."""
