"""What runs in the process of a Python model: `triton_python_backend_utils`, and its plumbing."""
