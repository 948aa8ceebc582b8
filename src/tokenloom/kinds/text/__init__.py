"""kind: text. One field of each record is one document."""
