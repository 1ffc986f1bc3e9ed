"""Python models, from the server's side: their processes, queues and calls."""
