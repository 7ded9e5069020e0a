"""Boot a kernel in an emulator, with or without a bundle, and run commands in it."""
