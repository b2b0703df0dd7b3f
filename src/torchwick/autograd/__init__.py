"""Gradients of compiled graphs: tracing the backward pass, splitting it off, and the node that runs it."""
