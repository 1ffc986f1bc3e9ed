"""Reading and validating a repository on disk."""
