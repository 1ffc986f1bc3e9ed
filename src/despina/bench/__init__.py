"""A load generator for OpenAI and KServe gRPC servers: what `despina bench` runs."""
