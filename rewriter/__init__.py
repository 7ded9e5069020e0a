"""Gates become rewritten modules and a patch plan for vmlinux, and are verified."""
