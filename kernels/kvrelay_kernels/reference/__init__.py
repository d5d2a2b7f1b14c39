"""The reference back end: each op in plain float32 torch, for other back ends to be tested against."""
