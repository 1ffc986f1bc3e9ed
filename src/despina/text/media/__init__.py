"""Media in prompts: from an address to a file's bytes, and from those to an encoder's inputs."""
