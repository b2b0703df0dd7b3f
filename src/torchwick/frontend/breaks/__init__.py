"""Ending a capture: side effects, graph breaks, and resuming after them."""
