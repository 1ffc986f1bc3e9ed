"""Moving KV between engines, in threads beside the step loop.

The side that will decode pulls. Its rank 0 claims the lease from the other side's rank 0, each of
its ranks reads the heads that it needs from whichever ranks hold them, and the claim is ended.
"""
