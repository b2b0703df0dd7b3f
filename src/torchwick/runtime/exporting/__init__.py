"""`export`: captures a model whole, once for each kind of size that it treats differently."""
