"""The machine and the process: logs, the CUDA driver, NVML and file descriptors."""
