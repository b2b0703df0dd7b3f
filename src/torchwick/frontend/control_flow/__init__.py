"""Branches and loops that a tensor decides, kept in the graph."""
