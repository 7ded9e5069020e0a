"""Check a rewritten module from its bytes alone. This uses no other part of the rewriter."""
