"""Runs llguidance in child processes, because nothing else can stop it, and most of it holds the GIL."""
