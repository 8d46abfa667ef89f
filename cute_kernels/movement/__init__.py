"""Permutation, row gather and row scatter-add."""
