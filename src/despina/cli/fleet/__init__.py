"""The commands for several workers: cluster files, launchers, Slurm and Dynamo."""
