"""The native back end: partition a graph, schedule each stretch into kernels, and compile those with LLVM."""
