"""Prepares on a Ray cluster."""
