"""The ways in which models write tool calls and reasoning. `table.py` lists them all."""
