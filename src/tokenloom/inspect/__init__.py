"""Looks on: what a run holds and why, as plain data that the command line prints."""
