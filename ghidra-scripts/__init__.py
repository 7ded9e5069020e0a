"""The scripts that Ghidra runs."""
