"""The KV cache: who holds its blocks, and moving them between engines."""
