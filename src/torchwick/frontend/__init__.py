"""The bytecode interpreter: runs Python on fake tensors, and returns a graph with its guards and effects."""
