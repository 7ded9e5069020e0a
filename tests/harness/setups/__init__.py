"""For each family of guest tests: its bundles, its guests and its fixture modules."""
