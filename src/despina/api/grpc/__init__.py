"""A gRPC server on the event loop itself.

grpcio's server accepts one call at a time and passes every operation through a thread, which makes
it much slower with many streams. docs/performance.md has the measurement.
"""
