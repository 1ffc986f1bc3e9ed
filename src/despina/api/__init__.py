"""The network interfaces: KServe over HTTP and gRPC, OpenAI, and metrics."""
