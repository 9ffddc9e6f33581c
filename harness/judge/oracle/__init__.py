"""Computes the right answers to a draw, and says how far from them a solution may be."""
