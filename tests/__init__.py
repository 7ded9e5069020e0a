"""All tests. docs/development.md says which `make` target runs which."""
