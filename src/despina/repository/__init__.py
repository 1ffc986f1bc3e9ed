"""Models that take and give tensors, and the repository that serves them by name."""
