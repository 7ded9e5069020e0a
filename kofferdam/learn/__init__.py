"""`kofferdam learn`: from an audit to a policy."""
