"""Commands that boot a guest or run in one."""
