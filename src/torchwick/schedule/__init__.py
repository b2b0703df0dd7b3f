"""Decides what is computed by which kernel, in what order, and where each result lies in memory."""
