"""The escape analysis, which proves that no other module can have an address."""
