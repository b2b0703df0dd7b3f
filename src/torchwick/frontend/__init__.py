"""The bytecode interpreter: runs Python on fake tensors, and returns a graph with its guards and effects."""

from torchwick.frontend import namespaces, patterns

__all__ = ["namespaces", "patterns"]  # imported for the instructions that they register
