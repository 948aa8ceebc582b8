"""Decides which documents are in which split."""
