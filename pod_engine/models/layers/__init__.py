"""The layers of all families. Each says what it reads, how ranks split it, and what it caches."""
