"""Code becomes functions, instructions, references, side tables and crossings."""
