"""kind: ids. Records that are already tokenized."""
