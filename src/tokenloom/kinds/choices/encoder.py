"""Encodes records of choices. A document's tokens are the state's text; all else is in further arrays.

Questions and choices are not tokenized here. Rows name them by a hash, and each block lists the texts that it met.
"""

import contextlib
import difflib
import threading
from collections import Counter
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from tokenloom.arrays import bounds
from tokenloom.errors import BadFile, BadRecord, TokenloomError, printable
from tokenloom.kinds.choices import state as states
from tokenloom.kinds.choices import values
from tokenloom.kinds.choices.keys import ChoiceSource
from tokenloom.kinds.choices.parsed_row import ParsedRow, row_arrays, row_hashes
from tokenloom.kinds.choices.review import ChoicesReviewer, minus_one_is_a_class, numbered_answers
from tokenloom.kinds.choices.roles import Roles, find_roles, lifted
from tokenloom.kinds.choices.stored import (
    FOUND,
    MINUS_ONE,
    MISSING,
    PARSED,
    UNUSED,
)
from tokenloom.kinds.encoder import SURROGATE, fields_in_use, hash_tokens, id_type
from tokenloom.kinds.map_advice import Reshape, all_content
from tokenloom.kinds.record_weights import RecordWeights, without_weight
from tokenloom.kinds.token_checks import UNKNOWN, count_unknown
from tokenloom.store.shard import Encoded
from tokenloom.tokenizer import Definition, load

_STATE_ENCODER_LOCK = threading.Lock()  # a user's function need not be thread-safe
_ROWS_PER_CALL = 1024


class ChoicesEncoder:
    """Turns records of choices into documents. The source's `first` records fix the parts and types of the state."""

    kind = "choices"
    masked = False
    bos_id: int | None = None
    wanted: frozenset[str] | None = None

    def __init__(self, source: ChoiceSource, definition: Definition, first: list[Any]) -> None:
        given = source
        self._named_weight = (given.fields or {}).get("weight")
        source = without_weight(source)
        self._source = source.model_copy(update={"records": None})
        self._definition = definition
        self._roles: dict[tuple[Any, ...], Roles] = {}
        self._fixed_choices = None if source.choices is None else values.Choices(list(source.choices))
        self.python_bound = True
        self.portable = source.state_encoder is None
        if source.question is not None and "question" in (source.fields or {}):
            raise TokenloomError("question and fields.question both give the question. Keep one.")
        first = self._flattened(first)
        found = [state for state in self._states(first) if not isinstance(state, BadRecord)]
        self._schema = states.infer_schema(found, source.state_dtype)
        self._records_list_choices = any(self._roles_of(record).has_choices for record in first)
        self._minus_one_is_a_class = minus_one_is_a_class(self._labels(first))
        # Beside a label or the input of a state_encoder, a weight may be one more fact about the thing to classify.
        is_quiz = self._records_list_choices and source.state_encoder is None
        self._weights = RecordWeights(given, first, bare_is_clear=is_quiz)
        self.detected: object = [
            self._schema,
            self._records_list_choices,
            self._minus_one_is_a_class,
            self._weights.may_be_missing,
        ]
        self._counts_from_zero = source.answer_as is not None or numbered_answers(first, self._answer_and_choices)[0]
        self._asks = not source.fields and source.state_encoder is None
        self._taken = fields_in_use(source) | self._weights.used
        self._reviewer = ChoicesReviewer(self._roles_of, self._taken, self._asks, first)
        self.notes = list(self._weights.notes)
        for roles in map(self._roles_of, first[:1]):
            about_labels = " The choices are the distinct labels." if self._choices_are_labels(roles) else ""
            self.notes.append(f"Takes {roles}.{about_labels}")
            self.notes += [f'For "{b}" instead, set fields: {{{a}: {b}}}.' for a, b in roles.passed_over.items()]

    def _flattened(self, records: list[Any]) -> list[Any]:
        """Lifts choices out of a nested question, unless `fields` or a `state_encoder` expects the original shape."""
        return records if self._source.fields or self._source.state_encoder else list(map(lifted, records))

    def _labels(self, records: list[Any]) -> set[str | None]:
        labels = set()
        for record in records:
            with contextlib.suppress(BadRecord):
                labels.add(values.read_label(self._roles_of(record).get("answer", record)))
        return labels

    def _answer_and_choices(self, record: dict[str, Any]) -> tuple[Any, values.Choices | None]:
        return self._roles_of(record).get("answer", record), self._choices(record)

    def review(self, records: list[Any], opening: bool) -> list[str]:
        records = self._flattened(records)
        if self._source.answer_as is None and (opening or not self._counts_from_zero):
            has_zero, beyond = numbered_answers(records, self._answer_and_choices)
            if beyond is not None and not has_zero:
                raise BadFile(
                    "the answer is the number of the choices, and no answer is 0, so answers seem to count from 1. "
                    "If they do, set answer_as: number. If they count from 0, set answer_as: index.",
                    beyond,
                )
        return [] if self._source.state_encoder else self._reviewer(records, opening)

    def reshape(self, record: dict[str, Any]) -> Reshape | None:
        """For a record without a question and a state: its unused texts become the question."""
        roles = self._roles_of(record)
        if self._source.fields or self._source.question is not None or self._schema or "question" in roles.fields:
            return None
        unused = {name: record[name] for name in roles.unused if name in record}
        found = all_content(unused, as_text=True, as_chat=False, field="question")
        return found and Reshape(found.entries, keeps_others=True)

    def texts(self, record: dict[str, Any]) -> Iterator[str]:
        """The texts of the state, the question, and the choices or else the label."""
        (record,) = self._flattened([record])
        row = self._parse_row(record, next(self._states([record])))
        found = [*row.state.values(), row.question, *row.choices, row.label]
        return (text for text in found if isinstance(text, str) and text)

    def _roles_of(self, record: dict[str, Any]) -> Roles:
        names = tuple(record)
        if names not in self._roles:
            free = [name for name in names if name != self._named_weight]
            self._roles[names] = find_roles(free, self._source.fields or {}, self._source.question is not None)
        return self._roles[names]

    def _choices_are_labels(self, roles: Roles) -> bool:
        return self._fixed_choices is None and not roles.has_choices

    def _states(self, records: list[Any]) -> Iterator[dict[str, Any] | BadRecord]:
        """The parts of each record's state, or the error that reading them gave."""
        source = self._source
        if source.state_encoder is not None:
            for start in range(0, len(records), _ROWS_PER_CALL):
                some = records[start : start + _ROWS_PER_CALL]
                with _STATE_ENCODER_LOCK:
                    result = source.state_encoder(some)
                yield from states.split_result(result, len(some))
            return
        for record in records:
            try:
                roles = self._roles_of(record)
                if roles.state_columns:
                    cells = {field.spec: field.get(record) for field in roles.state_columns}
                    state = states.from_columns(cells, source.state_dtype)
                elif (source.fields or {}).get("state"):
                    state = roles.fields["state"].get(record)
                else:
                    state = roles.get("state", record)
                yield states.named_parts(state, source.state_dtype)
            except BadRecord as error:
                yield error

    def _choices(self, record: dict[str, Any]) -> values.Choices | None:
        """The record's choices, or None where they are the source's distinct labels."""
        roles = self._roles_of(record)
        if self._fixed_choices is not None:
            return self._fixed_choices
        if roles.columns:
            cells = [field.get(record) if field.present(record) else None for field in roles.columns]
            while cells and values.is_missing(cells[-1]):
                cells.pop()
            return values.read_choices(cells)
        if roles.has_choices:
            return values.read_choices(roles.fields["choices"].get(record))
        if self._records_list_choices:
            raise BadRecord(
                f"the record has no choices, unlike the first (found: {_field_list(record)}). Give it some."
            )
        return None

    def _parse_row(self, record: dict[str, Any], state: dict[str, Any] | BadRecord) -> ParsedRow:
        if isinstance(state, BadRecord):
            raise state
        roles = self._roles_of(record)
        source = self._source
        # 1. The question, with any instruction before it.
        question = source.question
        if question is None and "question" in roles.fields:
            question = values.text_of(roles.fields["question"].get(record), "the question")
            instruction = roles.instruction and roles.instruction.get(record)
            if isinstance(instruction, str) and instruction.strip() not in question:
                question = f"{instruction}\n\n{question}"
        if question is None and not self._schema:
            raise BadRecord(
                f"the record has no question and no state (found: {_field_list(record)}). "
                "Set fields: {question: NAME}, or columns for a file without a header."
            )
        # 2. The choices and the answer. A classification file has a label in place of both.
        choices = self._choices(record)
        given = roles.get("answer", record)
        label = None
        answer = values.NO_ANSWER
        if isinstance(given, list | dict | np.ndarray):
            raise BadRecord("the answer is a list or an object. Give one choice, or name it with fields: {soft: NAME}.")
        minus_one = values.read_label(given) == "-1" and source.answer_as != "text"
        if choices is not None:
            minus_one &= "-1" not in choices.texts
            answer = answer if minus_one else values.read_answer(given, choices, source.answer_as)
        else:
            minus_one &= not self._minus_one_is_a_class
            label = values.read_label(given)
        # 3. Soft labels and teacher logits. Scores beside the choices serve as soft labels, unless they are the logits.
        soft = values.read_numbers(roles.get("soft", record), "soft", choices)
        scored = roles.fields.get("choices")
        logits = roles.fields.get("teacher_logits")
        if (
            soft is None
            and choices
            and choices.scores is not None
            and not (scored and logits and scored.spec == logits.spec)
        ):
            soft = values.read_numbers(choices.scores, "the choices' scores", choices)
            if answer == values.NO_ANSWER and soft is not None and soft.max() > 0 and (soft == soft.max()).sum() == 1:
                answer = int(soft.argmax())
        teacher = values.read_numbers(roles.get("teacher_logits", record), "teacher_logits", choices)
        if teacher is not None and not (teacher < np.inf).all():
            raise BadRecord("teacher_logits has NaN or infinity. Mend it.")
        return ParsedRow(
            states.conform(state, self._schema),
            question or "",
            choices.texts if choices else [],
            answer,
            None if minus_one else label,
            None if soft is None else values.distribution(soft),
            teacher,
            values.read_score(roles.get("score", record)),
            minus_one,
        )

    def _check_names(self, record: dict[str, Any], remarks: dict[tuple[str, str], str]) -> None:
        """A record may lack a named field, but not because it spells the name in another way."""
        roles = self._roles_of(record)
        named = self._source.fields or {}
        for field in (*(roles.fields[role] for role in named if role in roles.fields), *roles.columns):
            try:
                field.get(record)
                remarks[FOUND, field.spec] = ""
            except BadRecord as error:
                if difflib.get_close_matches(field.spec, roles.unused, 1, 0.8):
                    raise
                remarks.setdefault((MISSING, field.spec), str(error))

    def encode(self, records: list[Any]) -> Iterator[Encoded]:
        return self._weights.encode(records, self._encode)

    def _encode(self, records: list[Any]) -> Iterator[Encoded]:
        # 1. Parse each record into a row, a problem or a drop.
        records = self._flattened(records)
        rows: list[ParsedRow] = []
        kept = []
        problems = []
        dropped = []
        hashes = []
        remarks = {(PARSED, ""): ""} if self._source.special_tokens == "parse" else {}
        for number, (record, state) in enumerate(zip(records, self._states(records), strict=True)):
            try:
                row = self._parse_row(record, state)
                self._check_names(record, remarks)
                if not (row.question.strip() or row.state or self._records_list_choices):
                    dropped.append((number, "the text is empty"))
                    continue
                hashes.append(row_hashes(row))
            except BadRecord as error:
                problems.append((number, str(error)))
            except UnicodeEncodeError:
                problems.append((number, SURROGATE))
            else:
                rows.append(row)
                kept.append(number)
                if row.is_unlabelled and self._source.state_encoder is None:
                    remarks |= {(UNUSED, printable(name[:60])): "" for name in self._roles_of(record).unused}

        # 2. Tokenize the states' texts, which become the documents.
        texts = [name for name, (dtype, _) in self._schema.items() if dtype == states.TEXT]
        tokenizer = load(self._definition)
        parse = self._source.special_tokens == "parse"
        ids, offsets = tokenizer.encode_batch([str(row.state[name]) for row in rows for name in texts], parse)
        unknown = count_unknown(ids, tokenizer)
        parts = np.diff(offsets).reshape(len(rows), len(texts))
        lengths = parts.sum(axis=1)
        # Every document has a token, so one without text gets a 0 that no batch holds.
        ids = np.insert(ids, bounds(lengths)[:-1][lengths == 0], 0)
        lengths = np.maximum(lengths, 1)

        # 3. Put everything else into arrays beside them.
        extras = row_arrays(rows) | {f"length_{name}": parts[:, at] for at, name in enumerate(texts)}
        for name, (dtype, shape) in self._schema.items():
            if dtype != states.TEXT:
                extras[name] = np.array([row.state[name] for row in rows], dtype).reshape(len(rows), *shape)
        lines = msgspec.json.Encoder().encode_lines([(*key, printable(text)) for key, text in remarks.items()])
        extras["remarks"] = np.frombuffer(lines, np.uint8)
        table = np.array(hashes, np.uint64).reshape(-1, 3)
        counts = Counter(
            unlabelled=sum(row.is_unlabelled for row in rows),
            with_soft=sum(row.soft is not None for row in rows),
            with_teacher_logits=sum(row.teacher is not None for row in rows),
            with_score=int((~np.isnan(extras["score"])).sum()),
        )
        counts.update({MINUS_ONE: sum(row.minus_one for row in rows), UNKNOWN: unknown})
        yield Encoded(
            ids.astype(id_type(tokenizer.vocab_size)),
            lengths,
            np.array(kept, np.int64),
            np.column_stack([table[:, :2], table[:, 1] ^ hash_tokens(ids, lengths)]),
            table[:, 2].astype(np.int64),
            extras=extras,
            problems=problems,
            dropped=dropped,
            counts=dict(counts),
        )


def _field_list(record: dict[str, Any]) -> str:
    return printable(", ".join(map(str, record))[:200])
