"""Write the binary tables that the monitor reads."""
