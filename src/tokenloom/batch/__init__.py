"""From a step's rows to the arrays of a batch.

step ─ builder ─► a plan of rows ─ tokens ─► pieces of shards ─ fill ─► arrays ─ the kind's shape ─► Batch
"""
