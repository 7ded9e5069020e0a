"""What the tests share: guests, fault drivers and comparisons."""
