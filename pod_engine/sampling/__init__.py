"""Draws each sequence's next token from its logits, within its grammar."""
