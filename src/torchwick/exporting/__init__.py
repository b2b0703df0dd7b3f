"""`export`, which captures a model whole, and the file format that it is saved in."""
