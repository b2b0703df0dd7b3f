"""Keeps compiled variants in the disk cache, for another process or another model of the same build."""
