"""Model families, written once over the op interface."""
