"""Changing code, and verifying the result."""
