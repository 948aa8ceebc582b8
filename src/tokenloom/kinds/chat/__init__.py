"""Conversations, and which of their tokens are trained. docs/guides/chat.md gives the method.

record ─ roles, shapes ─► Conversation ─ template, spans ─► Sample (text and spans) ─ tokens ─► ids and mask runs
"""
