"""Tensor parallelism: one pod as several processes. It is applied to a model from outside."""
