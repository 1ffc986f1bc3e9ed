"""A gRPC server on the event loop itself.

`grpc.aio` passes every operation through a thread and back, which costs the loop about 100 us for
a streamed message: more than all else that a token costs.
"""
