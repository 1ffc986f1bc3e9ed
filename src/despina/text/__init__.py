"""Text on top of a token generator: tokenising, chat templates, detokenising and stop strings."""
