"""The gates: the code that changes rights at each way into and out of a module."""
