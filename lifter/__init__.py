"""Decode and analyse the code of modules and of vmlinux."""
