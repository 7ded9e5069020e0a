"""The project's own benchmarks and checks. None of this is installed."""
