"""Plan what the monitor patches at run time: in vmlinux, and in modules that it attaches."""
