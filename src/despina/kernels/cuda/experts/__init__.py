"""A mixture of experts: routing, a GEMM for each expert's rows, and the weighted sum."""
