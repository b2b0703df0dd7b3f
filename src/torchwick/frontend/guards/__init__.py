"""What a capture assumed about its call, and the functions that check it."""
