"""A user's own tokenizer: any object with `encode(text)` and `vocab_size`. A store describes it, and has no code."""
