"""What is made once for each distinct question and choice of a store, and kept in the cache.

    shards ─ strings ─► distinct texts ─ ids ─► tokens ─ frozen ─► an encoder's states and pooled vectors

In each table, entry 0 stands for an absent choice: no text, no tokens, and zeros.
"""
