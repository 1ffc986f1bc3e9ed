"""Checkpoints and the architectures that they hold."""
