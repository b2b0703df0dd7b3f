"""CPython's bytecode as the interpreter's own instructions, and where control can go in it."""
