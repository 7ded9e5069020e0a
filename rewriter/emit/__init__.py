"""Assemble machine code, and edit the object files that it goes into."""
