"""The representations: graphs of tensor ops, and the index and scalar expressions that say what one element is."""
