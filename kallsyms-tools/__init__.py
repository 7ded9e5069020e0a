"""A kernel image becomes facts: ELF, symbols, BTF types, exports, CRCs and vermagic."""
