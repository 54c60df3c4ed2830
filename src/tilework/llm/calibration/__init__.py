"""Quantizing for the least error in what a model computes, as seen on a sample of text."""
