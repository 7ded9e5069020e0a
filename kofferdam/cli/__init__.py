"""The command line. It parses options and prints; the other packages do the work."""
