"""Sealed credentials, page tables and variables."""
