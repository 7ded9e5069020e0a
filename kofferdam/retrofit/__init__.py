"""`kofferdam retrofit`."""
