"""Find and read what the user names: a kernel, its modules and the policy files."""
