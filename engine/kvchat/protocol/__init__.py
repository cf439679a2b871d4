"""OpenAI's chat format, in both directions, and what kvchat adds to it."""
