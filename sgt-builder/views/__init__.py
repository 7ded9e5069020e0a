"""Work out which of vmlinux's functions each confined program may use."""
