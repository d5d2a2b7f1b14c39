"""Turns a checkpoint and a pod's settings into a model, its pools and its scheduler."""
