"""What the tests share: bundles, the guest pool, the fault driver and comparisons."""
