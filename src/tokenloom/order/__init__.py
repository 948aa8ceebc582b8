"""From a step to segments, by integer arithmetic on lengths and mask runs. docs/internals/order.md specifies it.

    step ─ run ─► places in a mix ─ mix ─► places in a stream ─ stream ─► rows of a source ─ layout ─► segments

Nothing here opens a file or sees a token, and every function works on whole arrays.
"""
