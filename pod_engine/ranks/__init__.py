"""Tensor parallelism: one pod as several processes."""
