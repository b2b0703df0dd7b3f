"""`quantize`, and the tensor subclass of the weights that it makes."""
