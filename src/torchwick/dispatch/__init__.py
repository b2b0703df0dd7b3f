"""The layers that an op passes through on its way from PyTorch's dispatcher into a graph."""
