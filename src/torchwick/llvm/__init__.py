"""Renders the loop IR for LLVM, turns it into machine code, and calls that."""
