"""All that torchwick assumes about CPython, PyTorch's private names, the processor, the system and OpenMP."""
