"""From a checkpoint's files to weights in the kernels' layouts."""
