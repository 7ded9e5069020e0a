"""Tests that boot machines of their own: other kernels, Bochs, and whole Debian systems."""
