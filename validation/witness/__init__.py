"""Check a guest from outside, through its registers and RAM."""
