"""Guesses at the next tokens, which one pass then checks together."""
