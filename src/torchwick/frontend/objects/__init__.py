"""Python's data model, over real objects and the stand-ins for tensors and dynamic numbers."""
