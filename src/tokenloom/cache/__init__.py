"""The cache folder: names, locks, leases, pruning, and why a source is a miss."""
