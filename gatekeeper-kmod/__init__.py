"""The C and assembly sources of all that runs on the target. `retrofit` compiles them."""
