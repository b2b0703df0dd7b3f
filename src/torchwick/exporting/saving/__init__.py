"""The file format of a saved program, which docs/deployment.md specifies."""
