"""Models that despina has no file for. They borrow their definition from `transformers`."""
