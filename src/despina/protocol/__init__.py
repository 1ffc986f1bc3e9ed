"""What crosses between processes: requests, messages, settings and tensors."""
