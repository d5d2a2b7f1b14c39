"""The step loop, and how a step's plan becomes a forward."""
