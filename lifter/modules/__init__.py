"""Analyses of one module's functions."""
