"""The ops that PyTorch's derivative formulas call, by the family of the op that they differentiate."""

from torchwick.ops.backward import activations, losses, movement, norms

__all__ = ["activations", "losses", "movement", "norms"]
