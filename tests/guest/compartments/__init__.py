"""What a compartment can and cannot do."""
