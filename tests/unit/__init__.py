"""One stage at a time, on the host. Nothing boots."""
