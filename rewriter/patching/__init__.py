"""Replace instructions, mostly to remove sensitive sequences, and prove each replacement."""
