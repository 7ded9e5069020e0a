"""`kofferdam validate`: whether a bundle protects, and changes no result."""
