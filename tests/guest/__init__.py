"""Claims about the running kernel, in QEMU guests that the tests of one kernel share."""
