"""Find the byte sequences that could undo a protection key."""
