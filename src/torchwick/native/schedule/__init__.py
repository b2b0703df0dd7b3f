"""Decides what the kernels are: fusion, then layout, then memory."""
