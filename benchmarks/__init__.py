"""Speed measurements. `python -m benchmarks` runs them all."""
