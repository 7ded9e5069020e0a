"""The monitor's layers, and the parts of it that can be built for the host."""
