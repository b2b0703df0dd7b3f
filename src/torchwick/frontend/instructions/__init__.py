"""What each of the decoder's instructions does, for the machine that captures and the one that runs plainly."""
