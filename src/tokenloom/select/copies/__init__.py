"""Finds copies and near-copies among stored documents. docs/guides/near-copies.md specifies the result.

`search.py` runs the steps: signatures (`minhash.py`), links between documents that share a band (`buckets.py`), and a
pass in order that compares real shingles (`verify.py`).
"""
