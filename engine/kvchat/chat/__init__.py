"""A conversation: its turns, the loop in which the model calls tools, and saving it."""
