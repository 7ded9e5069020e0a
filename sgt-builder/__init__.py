"""Lifted code and a policy become compartments, keys and the switch gate table (SGT)."""
