"""`kofferdam report`: one page about a bundle and its results."""
