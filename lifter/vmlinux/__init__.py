"""Analyses of vmlinux's code and data."""
