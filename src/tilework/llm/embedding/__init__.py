"""Texts to vectors, with the models that sentence-transformers saves."""
