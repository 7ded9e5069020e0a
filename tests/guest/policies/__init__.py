"""Rules, views, and attaching to modules that are in use."""
