"""A pod as its event loop and its ports see it."""
