"""GEMMs with fused epilogues, for 16-bit and quantised weights."""
