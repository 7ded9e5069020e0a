"""Whole systems for tests/system: Debian on a disk, the stacks, and the matrix."""
