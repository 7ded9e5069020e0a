"""Hardware compartments for the modules of a stock Linux kernel."""

__version__ = "0.1.0"
