"""Other tools' token files: one module for each format, which reads it and, for `export`, writes it.

All are little-endian. docs/guides/token-files.md has their layouts.
"""
