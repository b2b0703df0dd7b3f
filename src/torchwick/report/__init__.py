"""What a person reads: `explain`, its page, and the command line."""
