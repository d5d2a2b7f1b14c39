"""Decides what each forward computes, without touching a tensor."""
