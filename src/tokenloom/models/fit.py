"""Picks the format in which a model reads each document as it would alone."""

import contextlib
import warnings
from dataclasses import replace

from tokenloom.batch.objective import Objective
from tokenloom.batch.shape import Labels, Presentation
from tokenloom.errors import TokenloomError, TokenloomWarning, printable
from tokenloom.kinds.kind import SEQUENCES
from tokenloom.models.structure import Model
from tokenloom.models.trial import Trial, TrialFailed
from tokenloom.models.vocabulary import check_size, pad_id
from tokenloom.sources.open_run import OpenRun

OWN_LOSS = (
    "{}'s own loss ignores shift_labels or num_items_in_batch, so a batch has labels only where that loss is right. "
    "Sum the loss on shift_labels yourself, and divide by num_items_in_batch."
)


def packs(open_run: OpenRun) -> bool:
    """Whether a row may hold several documents that are to be kept apart."""
    several = (source.layout.isolated and source.options.layout != "windows" for source in open_run.sources)
    return open_run.kind.batches == SEQUENCES and any(several)


def _objectives(open_run: OpenRun) -> list[Objective]:
    return [source.objective for source in open_run.sources if source.objective is not None]


def _check_objectives(model: Model, open_run: OpenRun) -> None:
    """Raises if the model cannot learn a source's objective, or lacks a token that it adds."""
    core = model.held or model
    for objective in _objectives(open_run):
        problem = None
        if objective.predicts_next and core.is_masked:
            problem = "trains the next token, which it sees. Use a causal model, or another objective"
        elif not objective.predicts_next and model.is_causal and not model.is_masked:
            problem = "needs a masked language model, which sees both sides. Use one, or remove objective"
        elif core.vocab_size is not None and (largest := max(objective.added_ids, default=0)) >= core.vocab_size:
            problem = (
                f"adds id {largest:,}, and it embeds {core.vocab_size:,}. Give the model an embedding of "
                f"{largest + 1:,}, as resize_token_embeddings does"
            )
        if problem:
            raise TokenloomError(printable(f"{model.name} does not fit: objective: {objective.name} {problem}."))


class Fit:
    """Decides which formats and labels a model handles correctly.

    It runs the model if it can. Otherwise it judges by the model's structure. `failure` says why a run gave no answer.
    """

    def __init__(self, model: Model, open_run: OpenRun, may_run: bool = True) -> None:
        _check_objectives(model, open_run)
        self.predicts_next = all(objective.predicts_next for objective in _objectives(open_run))
        self.model = replace(model, predicts_next=self.predicts_next)
        self._trial = None
        self.failure = "it is divided among processes"
        self._isolated = any(source.layout.isolated for source in open_run.sources)
        self._packs = packs(open_run)
        if may_run and model.is_whole:
            sizes = [model.vocab_size, None if open_run.vocabulary is None else open_run.vocabulary.size]
            size = min(filter(None, sizes), default=2)
            trial = Trial(model, size, open_run.order.seq_len, self._isolated, self._packs)
            try:
                if model.inner is not None:
                    trial.runs()
                self._trial = trial
            except TrialFailed as error:  # as FlashAttention does on a CPU
                self.failure = str(error)

    def reads(self, presentation: Presentation) -> bool | None:
        """Whether the model reads each document as it would alone. None if that is unknown for a custom model."""
        model = self.model
        name = presentation.format
        # 1. Cases that need no run.
        # What follows a document in its row cannot reach a model that predicts the next token.
        is_alone = self.predicts_next and not self._packs and name != "flat"
        if name == "padded" or (model.inner is None and is_alone):
            return True
        core = model if model.inner is not None else model.held
        # A young model's recurrent layers may leak too little to be seen. Some follow the bounds of a single row.
        if core is not None and core.is_recurrent and self._isolated and name != "flat":
            return False
        # 2. Run the model.
        if self._trial is not None:
            try:
                return self._trial.reads(presentation, both_sides=not self.predicts_next)
            except TrialFailed as error:
                self.failure = str(error)
                if model.inner is not None:
                    return False
        # 3. Fall back on the structure of the transformers model, if there is one.
        if core is None:
            return None
        if not self._structure_allows(core, presentation) or not model.takes("position_ids"):
            return False
        return True if core is model else None

    def _structure_allows(self, model: Model, presentation: Presentation) -> bool:
        """Judges a transformers model by its structure."""
        name = presentation.format
        if model is self.model and not model.is_causal:
            return False
        if name != "flat" and not self._isolated and not model.counts_from_pad:
            return True
        flash = "flash" in str(model.inner.config._attn_implementation)
        has_bounds = name == "flat" or (name == "hf" and presentation.bounds)
        return model.looks_able_to_pack and name != "shifted" and (has_bounds or not flash)

    def best(self, wanted: Presentation) -> Presentation:
        """Returns `wanted` if the model reads it correctly, else `padded`. Raises if that is unknown."""
        if (reads := self.reads(wanted)) is None:
            raise TokenloomError(
                printable(
                    f"It cannot be told whether {self.model.name} keeps packed documents apart: {self.failure}. "
                    'Pass format="padded", or the format that it is written for.'
                )
            )
        return wanted if reads else replace(wanted, format="padded")

    def labels(self) -> Labels | None:
        """The form of labels with which the model's own loss is right. None for a custom model that shows no loss."""
        model = self.model
        if model.inner is not None and not model.predicts_its_targets:
            return "none"
        if self._trial is not None:
            with contextlib.suppress(TrialFailed):
                return self._trial.labels() if self.predicts_next else self._trial.unshifted_labels()
        if model.inner is None:
            return None
        if model.looks_to_share_the_loss:
            return "shifted"
        return "none" if self.predicts_next else "aligned"


def present(open_run: OpenRun, format: str | None, model: Model | None, whole_steps: bool) -> Presentation:
    """Chooses a loader's presentation from its `format` and `model`. `whole_steps` says that there is one rank."""
    if model is not None:
        check_size(model, open_run.vocabulary)
    for objective in _objectives(open_run):
        format = format or objective.default_format
    if model is None or not open_run.kind.shape().sides:
        return padded_for(Presentation(format or "shifted"), open_run, None)
    fit = Fit(model, open_run)
    is_custom = model.inner is None and model.held is None
    wanted = Presentation(format or ("shifted" if is_custom else "hf"), bounds=model.takes("cu_seq_lens_q"))
    if format is None:
        wanted = fit.best(wanted)
    elif fit.reads(wanted) is False:
        raise TokenloomError(
            printable(
                f'{model.name} does not read each document of format="{format}" as it would alone. Leave format out, '
                'or pass format="padded".'
            )
        )
    if not is_custom and wanted.format != "shifted":
        labels = fit.labels() or "shifted"
        if open_run.kind.batches == SEQUENCES:  # other batches have no count, so a mean is right
            is_withheld = labels == "aligned" and not whole_steps
            is_unusual = labels != "shifted" and (model.held or model).is_causal
            if is_unusual or (is_withheld and not fit.predicts_next):  # a mean is what masked models usually take
                warnings.warn(printable(OWN_LOSS.format(model.name)), TokenloomWarning, stacklevel=3)
            labels = "none" if is_withheld else labels
        wanted = replace(wanted, labels=labels)
    return padded_for(wanted, open_run, model)


def padded_for(presentation: Presentation, open_run: OpenRun, model: Model | None) -> Presentation:
    """Sets the pad id, in formats that use one: the model's, else the tokenizer's, or 0 if the model lacks that id."""
    if presentation.format not in ("hf", "padded") or not open_run.kind.shape().sides:
        return presentation
    own = None if model is None else model.pad_id
    found = pad_id(open_run.vocabulary) if own is None else own
    fits = model is None or found < (model.vocab_size or found + 1)
    return replace(presentation, pad_id=found if fits else 0)
