"""Objectives other than the next token. Each is one module, and one line in table.py."""
