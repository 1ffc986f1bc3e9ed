"""Gated DeltaNet and Mamba-2. kernels/recurrent.py has their definition."""
