"""Inputs behind URLs.

    URL ─ finding ─► objects (s3, web, hub, other) ─ ranged ─► a file that can be read anywhere

Every read is of the version that was found, or fails.
"""
