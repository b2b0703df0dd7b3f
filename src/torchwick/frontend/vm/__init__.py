"""The machine that captures: it runs instructions, makes calls, and holds the state of one capture."""
