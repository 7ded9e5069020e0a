"""Read a kernel image: its ELF file, symbols, BTF types, exports, CRCs and vermagic."""
