"""Turns each source of a recipe into a store, doing only the work that the cache lacks.

    source ─► Job ─ plan_tasks ─► tasks ─ Builder ─► shards ─ assemble ─► manifest

A Job is a RecordJob, whose records are tokenized, or a TokenJob, whose token files are only indexed. Each gives the
one Builder a Pipeline, which turns a task's inputs into what its shards hold.
"""
