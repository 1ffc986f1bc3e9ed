"""Models that despina has no family for. They run through their definition in `transformers`."""
