"""What other tools call our keys."""

_OTHER_NAMES = {
    "files": ("path", "paths", "data", "data_files", "data_path", "data_dir", "dataset", "url"),
    "share": ("weight", "weights", "ratio", "proportion", "probability", "fraction"),
    "layout": ("packing", "pack", "sample_packing"),
    "seq_len": ("max_length", "max_seq_length", "max_len", "sequence_len", "seq_length", "block_size", "cutoff_len"),
    "holdout": ("val_set_size", "val_size", "test_size", "validation_split"),
    "sources": ("datasets",),
    "steps": ("max_steps",),
    "total_tokens": ("max_tokens", "train_tokens", "num_tokens"),
    "epochs": ("num_epochs", "num_train_epochs"),
}
_AT_THE_TOP = ("seq_len", "sources", "steps", "total_tokens", "epochs")


def our_name(name: str, at_top: bool) -> str | None:
    """Advice for a key that another tool has, with the place where ours belongs."""
    for ours, others in _OTHER_NAMES.items():
        if name.lower() in others:
            advice = f'unknown key "{name}". Use "{ours}"'
            if ours == "layout":
                advice += ": pack, windows or concat"
            if at_top != (ours in _AT_THE_TOP):
                advice += ", under sources: {NAME: ...}" if at_top else ", at the top"
            return advice
    return None
