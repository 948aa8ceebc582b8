"""Puts the tokenizer, the template and the stops that were trained into the checkpoints of a transformers Trainer."""

from pathlib import Path
from typing import Any

from transformers import Trainer

from tokenloom.adapters.stops import set_stops, trained_tokenizer
from tokenloom.errors import TokenloomError, printable
from tokenloom.loader import Loader
from tokenloom.sources.trained_tokenizer import TrainedTokenizer
from tokenloom.tokenizer.added_tokens import ids_of_added
from tokenloom.tokenizer.pipeline import AddedToken
from tokenloom.tokenizer.transformers_format import write_files

# The settings of a processing_class that change no id, and that a recipe knows nothing of.
_CARRIED_OVER = ("model_max_length", "model_input_names", "padding_side", "truncation_side")


class SavesTokenizer(Trainer):  # type: ignore[misc]
    """The Trainer overrides that save the tokenizer of the training loader over that of `processing_class`."""

    _has_written_tokenizer = False

    def train(self, *positional: Any, **named: Any) -> Any:
        # What would fail at the first checkpoint is reported before the first step.
        if trained := self._trained_tokenizer():
            _files(trained, self.processing_class)
            set_stops(self.model, trained)
        return super().train(*positional, **named)

    def save_model(self, output_dir: str | None = None, *positional: Any, **named: Any) -> None:
        self._has_written_tokenizer = False
        super().save_model(output_dir, *positional, **named)
        if not self._has_written_tokenizer:  # sharded weights are saved without `_save`
            self._write_tokenizer(output_dir)

    def _save(self, output_dir: str | None = None, *positional: Any, **named: Any) -> None:
        # Here, since `save_model` goes on to push the folder to the Hub.
        super()._save(output_dir, *positional, **named)
        self._write_tokenizer(output_dir)

    def _trained_tokenizer(self) -> TrainedTokenizer | None:
        loader = self.train_dataset
        return trained_tokenizer(loader) if isinstance(loader, Loader) else None

    def _write_tokenizer(self, output_dir: str | None) -> None:
        self._has_written_tokenizer = True
        if not self.args.should_save or (trained := self._trained_tokenizer()) is None:
            return
        folder = Path(self.args.output_dir if output_dir is None else output_dir)
        write_files(_files(trained, self.processing_class), folder)
        for config in set_stops(self.model, trained)[:1]:
            config.save_pretrained(folder)


def _files(trained: TrainedTokenizer, processing_class: Any) -> dict[str, str]:
    """The files of the trained tokenizer, with what only `processing_class` has: more tokens, padding and limits."""
    theirs = getattr(processing_class, "tokenizer", processing_class)
    if not hasattr(theirs, "added_tokens_decoder"):
        return trained.files()
    ours = trained.tokenizer
    added = ids_of_added(ours)
    more: list[AddedToken] = []
    for number, token in sorted(theirs.added_tokens_decoder.items()):
        if number in added and ours.token_id(token.content) != number:
            raise TokenloomError(
                printable(
                    f"Id {number} is {ours.decode([number])!r} by add_tokens, and {token.content!r} in the trainer's "
                    "processing_class. List the tokens that were added to that in add_tokens too, before the others."
                )
            )
        if number == ours.vocab_size + len(more):
            flags = token.special, token.normalized, token.lstrip, token.rstrip, token.single_word
            more.append(AddedToken(number, token.content, *flags))
    settings = {name: getattr(theirs, name) for name in _CARRIED_OVER}
    controls = ours.control_tokens | {token.content: token.id for token in more}
    if theirs.pad_token in controls:
        settings["pad_token"] = theirs.pad_token
    if theirs is not processing_class:
        settings["processor_class"] = type(processing_class).__name__
    files = trained.files(settings, more)
    if trained.chat is None and getattr(processing_class, "chat_template", None):  # no template was trained
        return {name: text for name, text in files.items() if not name.endswith(".jinja")}
    return files
