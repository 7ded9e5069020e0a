"""Look up the names in a policy, in the kernel and its modules, and make rules of them."""
