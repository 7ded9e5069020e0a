"""The work that `validate`, `learn` and `bench` give to a bundle's modules."""
