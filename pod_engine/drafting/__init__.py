"""The drafters that run a model: a smaller one, or the target's MTP layer."""
