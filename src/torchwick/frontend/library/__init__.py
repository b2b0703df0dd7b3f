"""What the interpreter knows about functions that it cannot, or need not, interpret.

Each is pure (run now, on safe arguments), a query (run now, and again by the guards), deferred (logged as an effect),
or modelled. Any other native function is unknown, and ends the capture.
"""
