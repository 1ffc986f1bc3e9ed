"""Choosing each step's tokens. Plain data, with no tensors and no I/O."""
