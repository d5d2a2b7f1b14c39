"""The decode pod: receives a prompt's pages or computes them, and writes the answer. Internal."""
