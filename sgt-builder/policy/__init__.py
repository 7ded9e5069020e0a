"""Read, merge and write policy files. Nothing here needs a kernel."""
