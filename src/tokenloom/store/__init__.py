"""Shards, the stores that list them, and the cache that holds both. docs/store-format.md specifies the files."""
