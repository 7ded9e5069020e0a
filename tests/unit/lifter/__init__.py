"""Reading kernels and modules, and the analyses of their code."""
