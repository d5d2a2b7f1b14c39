"""The router: the public API, text, and the choice of pods and chunk sizes. Internal, and free of torch."""
