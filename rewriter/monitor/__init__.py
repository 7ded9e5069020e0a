"""Compile and link the monitor for one kernel and one bundle."""
