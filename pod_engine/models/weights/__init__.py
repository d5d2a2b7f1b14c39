"""Reads a checkpoint's tensors, or one rank's shards of them."""
