"""Writes kernels as LLVM IR text, with explicit vectors. LLVM is left to pick instructions and registers."""
