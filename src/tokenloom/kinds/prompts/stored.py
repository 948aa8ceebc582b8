"""How a shard holds prompts: each as JSON, in a column of bytes."""

from tokenloom.store.columns import Column

SIZES = Column("prompt_sizes")
PROMPTS = Column("prompt_json", "list", (SIZES.array, 0))
AS_TEXT = "served as text"
"""The count by which a store says that its prompts are texts, and not lists of messages."""
ANSWER_REMOVED = "with the last answer removed"
