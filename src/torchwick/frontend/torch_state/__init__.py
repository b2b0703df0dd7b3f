"""What PyTorch keeps beside its ops, as it is during a capture: modes, inference tensors and gradients."""
