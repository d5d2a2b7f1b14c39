"""Version 1. inference.proto is public, and pod.proto is internal."""
