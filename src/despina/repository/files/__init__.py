"""A repository as it lies on disk, and what can be wrong with it."""
