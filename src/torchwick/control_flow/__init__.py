"""`cond`, `while_loop` and `scan`: how each runs, is captured as a node with regions, and is differentiated."""
