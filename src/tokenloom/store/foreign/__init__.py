"""Other tools' token files: one module for each format, which reads it and, for `export`, writes it.

All are little-endian. docs/reference/formats.md has their layouts.
"""
