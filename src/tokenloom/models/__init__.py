"""Finds out what a user's model can read. No module here imports torch before it is given a model."""
