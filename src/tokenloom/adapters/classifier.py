"""Makes a Trainer of a sequence classifier take loaders of choices: the question is the text, the answer the class."""

from typing import Any, cast

import torch

from tokenloom.adapters.examples import Examples, WithExamples
from tokenloom.adapters.weighted_loss import has_own_compute_loss
from tokenloom.batch.batch import Batch
from tokenloom.batch.fill import IGNORE
from tokenloom.batch.shape import HasClasses
from tokenloom.batch.weights import LOSS_WEIGHTS
from tokenloom.errors import TokenloomError, printable
from tokenloom.loader import Loader
from tokenloom.models.structure import Model
from tokenloom.models.vocabulary import check_size

_NOT_LEARNED = ("soft", "teacher_logits", "score")


class WithClassifier(WithExamples):
    """The overrides for a Trainer that is not one of TRL's. Rows of tokens are left to WithLoader."""

    def _takes(self, loader: Loader) -> bool:
        return isinstance(loader.cursor.builder.shape, HasClasses)

    def _check_examples(self, loader: Loader) -> None:
        model = Model.of(self.model)
        if model.inner is not None and not model.is_classifier:
            raise TokenloomError(
                printable(
                    f"A Trainer takes kind: choices for a sequence classifier (got {model.name}). Load the model with "
                    "AutoModelForSequenceClassification."
                )
            )
        _check_rows(loader)
        if loader.cursor.builder.shape.weights is not None:
            self._check_weighted_loss(model)
        check_size(model, loader.cursor.run.vocabulary)
        classes = _classes(loader)
        trained = self.train_dataset
        if isinstance(trained, Loader) and self._takes(trained) and _classes(trained) != classes:
            raise TokenloomError(
                "This loader has other classes than the one for training, or another order of them. Give both "
                "recipes the same list as choices."
            )
        if model.inner is not None:
            _fit_config(model, classes)

    @property
    def _user_applies_weights(self) -> bool:
        return bool(getattr(self, "applies_loss_weights", False))

    def _check_weighted_loss(self, model: Model) -> None:
        """Raises unless the loss is known to be cross-entropy, since it is worked out again from the logits."""
        is_shipped = type(model.inner).__module__.startswith("transformers.")
        is_stock = is_shipped and "_loss_function" not in vars(model.inner) and self.compute_loss_func is None
        if not self._user_applies_weights and (not is_stock or has_own_compute_loss(self, self._base)):
            raise TokenloomError(
                "The recipe has weights, and a loss of your own may ignore them. In a compute_loss, return the mean of "
                f'the rows\' losses as weighted by inputs["{LOSS_WEIGHTS}"], and set '
                "trainer.applies_loss_weights = True."
            )

    def _examples(self, micro: Batch) -> Examples:
        present = torch.as_tensor(micro["row_present"]).cpu()
        ids, mask, labels = (
            torch.as_tensor(micro[key]).cpu()[present] for key in ("question_ids", "question_mask", "target")
        )
        rows = len(labels)
        if not rows:
            ids = torch.ones((1, 1), dtype=torch.int64)
            mask = torch.ones((1, 1), dtype=torch.bool)
            labels = torch.tensor([IGNORE])
        width = max(1, int(mask.sum(1).max()))
        # A decoder finds a row's end by its pad id, and RoBERTa its positions.
        ids = ids.masked_fill(~mask, Model.of(self.model).pad_id or 0)
        examples = Examples(input_ids=ids[:, :width], attention_mask=mask[:, :width].long(), labels=labels)
        examples.rows = rows
        examples.scored = int((labels != IGNORE).sum())
        if LOSS_WEIGHTS in micro:
            weights = torch.as_tensor(micro[LOSS_WEIGHTS]).cpu()[present] if rows else torch.zeros(1)
            examples[LOSS_WEIGHTS] = weights.masked_fill(labels == IGNORE, 0)
            examples.scored = float(examples[LOSS_WEIGHTS].sum())
        return examples

    def _mean_loss(self, model: Any, inputs: Any, return_outputs: bool, examples: Examples) -> Any:
        labels = inputs["labels"]
        if not examples.scored:  # a mean over no answers is not a number, even with a weight of 0
            labels = torch.zeros_like(labels)
            inputs = inputs | ({LOSS_WEIGHTS: torch.ones_like(inputs[LOSS_WEIGHTS])} if LOSS_WEIGHTS in inputs else {})
        inputs = inputs | {"labels": labels}
        if LOSS_WEIGHTS in inputs and not self._user_applies_weights:
            weights = inputs.pop(LOSS_WEIGHTS)
            _, outputs = super()._mean_loss(model, inputs, True, examples)
            logits = outputs["logits"] if isinstance(outputs, dict) else next(o for o in outputs if o.ndim == 2)
            loss = _weighted_mean(logits, labels, weights, self.args.label_smoothing_factor)
            return (loss, outputs) if return_outputs else loss
        result = super()._mean_loss(model, inputs, return_outputs, examples)
        loss = result[0] if return_outputs else result
        if loss.ndim:  # DataParallel gives a mean for each device, and their shares of the rows may differ
            counts = torch.stack([(part != IGNORE).sum() for part in labels.chunk(self.args.n_gpu)])
            loss = (loss.masked_fill(counts == 0, 0) * counts).sum() / counts.sum()
        return (loss, result[1]) if return_outputs else loss


def _weighted_mean(logits: torch.Tensor, labels: torch.Tensor, weights: torch.Tensor, smoothing: float) -> torch.Tensor:
    losses = torch.nn.functional.cross_entropy(
        logits.float(), labels.to(logits.device), reduction="none", label_smoothing=smoothing
    )
    return (losses * (weights / weights.sum()).to(logits.device)).sum()


def _check_rows(loader: Loader) -> None:
    """Raises if the rows have anything that a classifier would not see."""
    if cast(HasClasses, loader.cursor.builder.shape).drops_classes():
        raise TokenloomError("choice_dropout has no effect on a classifier, which scores every class. Remove it.")
    keys = loader.cursor.builder.build(loader.cursor.run.order.first).keys()
    if "question_ids" not in keys or "choice_ids" not in keys:
        raise TokenloomError("A classifier reads ids, and not the outputs of the recipe's encoder. Remove encoder.")
    if any(key.startswith("state_") for key in keys):
        raise TokenloomError(
            "A classifier reads one text, the question, and these rows also have a state. Name the text as in "
            "fields: {question: text, state: null}, or join the two with a map."
        )
    for key in _NOT_LEARNED:
        if key in keys:
            raise TokenloomError(
                f"A classifier learns only the answer, and these rows also have {key}. Set fields: {{{key}: null}}."
            )


def _classes(loader: Loader) -> list[str]:
    """The names of the classes, which must be the same in every row."""
    found = cast(HasClasses, loader.cursor.builder.shape).classes()
    first, classes = next(iter(found.items()))
    for name, own in found.items():
        if not own:
            raise TokenloomError(
                f'Source "{name}": records differ in their choices, and a classifier has one set of classes. Use '
                "records with a text and a label."
            )
        if own != classes:
            raise TokenloomError(
                f'Sources "{first}" and "{name}" have different classes, so a number would stand for two of them. '
                "Give both the same list as choices."
            )
    return classes


def _fit_config(model: Model, classes: list[str]) -> None:
    """Raises if the model's head does not fit the classes. Gives their names to a config that has none."""
    config = model.inner.config
    name = printable(model.name)
    if config.num_labels != len(classes) or config.problem_type not in (None, "single_label_classification"):
        raise TokenloomError(
            f"The data has one of {len(classes):,} classes in each row, and {name} has num_labels={config.num_labels} "
            f"and problem_type={config.problem_type}. Load it with num_labels={len(classes)} and no problem_type."
        )
    if model.pools_at_last_token and model.pad_id is None:
        raise TokenloomError(
            f"{name} finds the end of a row by its pad id, and has none. Set model.config.pad_token_id, as to the "
            "tokenizer's pad_token_id."
        )
    names = [config.id2label[number] for number in range(len(classes))]
    if names == [f"LABEL_{number}" for number in range(len(classes))]:
        config.id2label = dict(enumerate(classes))
        config.label2id = {label: number for number, label in enumerate(classes)}
    elif any(own != label and own in classes for own, label in zip(names, classes, strict=True)):
        raise TokenloomError(
            f"{name} numbers the classes otherwise than the data does, so its id2label would be wrong. Give the source "
            "the model's order: choices: list(model.config.id2label.values())."
        )
