"""`kofferdam bench`: what a bundle costs, in counts and in a model of time."""
