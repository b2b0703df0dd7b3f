"""What `trace` and `make_graph` must know about a program that runs in CPython, and that passes no dispatcher."""
