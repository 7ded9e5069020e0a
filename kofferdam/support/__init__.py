"""What every other part uses: errors, outside programs, the cache and progress."""
