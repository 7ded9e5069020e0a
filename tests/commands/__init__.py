"""The workstation's commands, as a user runs them."""
