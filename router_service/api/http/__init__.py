"""The HTTP port's own routes, and the middleware that all of its routes pass through."""
