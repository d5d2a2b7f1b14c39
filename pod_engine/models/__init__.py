"""Models, written once over the op interface: families, the layers that they share, and their weights."""
