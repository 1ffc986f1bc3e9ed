"""despina: a fast LLM inference server."""
