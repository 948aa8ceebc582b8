"""Conversations, and which of their tokens are trained. docs/internals/loss-masks.md gives the method.

record ─ roles, shapes ─► Conversation ─ template, spans ─► Sample (text and spans) ─ tokens ─► ids and mask runs
"""
