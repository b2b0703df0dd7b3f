"""What every machine runs on: frames, the loop over them, and the plan of an attempt."""
