"""Holds a reply to a grammar, and changes nothing that the grammar allows."""
