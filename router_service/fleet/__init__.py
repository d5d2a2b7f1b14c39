"""The pods as the router knows them, and the choice of pods and chunk size for a request."""
