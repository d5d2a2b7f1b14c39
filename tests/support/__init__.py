"""What the tests share: checkpoints, and ways to run an engine or a cluster."""
