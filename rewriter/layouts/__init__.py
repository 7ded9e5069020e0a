"""The one definition of each binary table that Python writes and the monitor reads."""
