"""The function copier, and the copy module that carries a module's checked functions."""
