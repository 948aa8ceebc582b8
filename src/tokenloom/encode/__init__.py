"""Records in, documents out. Each kind is one module, listed in `kinds`."""
