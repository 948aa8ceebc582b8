"""The format on disk: shards, and the manifests that make stores of them.

docs/internals/store-format.md specifies the files.
"""
