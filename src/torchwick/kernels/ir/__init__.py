"""The loop IR: typed values, and a few statements that hold them."""
