"""Turns each source of a recipe into stores, doing only the work that the cache lacks.

source ─ job ─► inputs and keys ─ tasks ─► pieces of work ─ build ─► shards ─ assemble ─► manifest
"""
