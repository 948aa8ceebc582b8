from counting import corpora  # noqa: F401
