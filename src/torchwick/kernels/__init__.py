"""The loop IR, and the kernels that are written in it."""
