"""What Kofferdam stores and reads again: bundles, events, results, and their schemas."""
