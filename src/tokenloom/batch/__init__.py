"""From segments to arrays.

Steps ─ plan ─► pieces of shards ─ fill ─► arrays ─ formats ─► Batch
"""
