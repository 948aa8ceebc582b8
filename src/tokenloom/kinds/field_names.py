"""The one table of the names under which records hold each role. In each entry the best name comes first.

A field matches a name in any letter case, and with or without `_`, `-` and spaces.
"""

import itertools

from tokenloom.read.names import squashed

TEXT = ("text", "content", "document", "body", "raw_content", "code")
CONTEXT = ("context", "passage", "article", "paragraph", "story", "document", "contexts", "passages", "documents")
"""Fields with the passage that a question is about."""
REASONING = (
    *("reasoning_content", "thinking", "reasoning", "thought", "thoughts", "reasoning_trace", "rationale"),
    *("cot", "chain_of_thought", "complex_cot", "long_cot", "cot_content", "scratchpad"),
)
MEDIA = ("images", "image", "videos", "video", "audios", "audio")
RECORD_WEIGHT = ("weight", "loss_weight", "sample_weight")

CHAT = {
    "messages": ("messages", "conversations", "conversation", "chat", "dialogue", "dialog", "contents"),
    "prompt": ("prompt", "instruction", "user", "human", "question", "problem", "query", "input"),
    "completion": ("completion", "assistant", "response", "output", "solution", "answer", "target"),
    "chosen": ("chosen", "chosen_response", "response_chosen", "chosen_answer", "chosen_messages", "preferred_output"),
    "rejected": (
        *("rejected", "rejected_response", "response_rejected", "rejected_answer", "rejected_messages"),
        *("non_preferred_output", "rejected_output", "rejected_completion"),
    ),
    "system": ("system", "system_prompt", "system_message", "system_instruction"),
    "tools": ("tools", "functions"),
    "context": CONTEXT[:3],
    "reasoning": REASONING,
    "label": ("label", "kto_tag", "kto_label", "desirable", "is_desirable"),
    "weight": (*RECORD_WEIGHT, "train", "trainable"),
}
PROMPT_PARTS = ("instruction", "prompt", "input", *CONTEXT, "user", "human", "question", "problem", "query")
"""All of these that a record has make the user's turn, in this order."""
TURN_WEIGHT = ("weight", "train", "loss", "loss_weight", "trainable", "training", "learn", "compute_loss")
"""Keys of a message or a block. 0 or false makes it context only."""
TURN_MASKED = ("masked",)
"""Keys of a message or a block for which true makes it context only."""
CHAT_EXTRAS = ("history", "chat_template_kwargs", *MEDIA)
PROMPT_WORDS = frozenset({*CHAT["prompt"], *CONTEXT, "q", "src", "inputs", "questions"})
ANSWER_WORDS = frozenset(
    {*CHAT["completion"], "a", "tgt", "reply", "answers", "outputs", "responses", "summary", "targets"}
)
"""Words in the names of fields from which advice guesses what asks and what answers."""

CHOICES = {
    "state": ("state", "context", "passage", "features", *CONTEXT[2:6]),
    "question": ("question", "query", "prompt", "input"),
    "choices": ("choices", "options", "candidates", "endings", "mc1_targets", "mc2_targets", "target_scores"),
    "answer": (
        *("answer", "answerkey", "answer_key", "answer_index", "label", "target", "intent", "class"),
        *("answer_idx", "correct_answer", "correct_option", "correct", "gold", "gold_label", "gold_answer"),
    ),
    "soft": ("soft", "soft_labels", "probs", "probabilities"),
    "teacher_logits": ("teacher_logits", "logits"),
    "score": ("score",),
}
CLASSIFIED_TEXT = ("text", "sentence", "utterance")

IDS = {
    "input_ids": ("input_ids", "token_ids", "tokens", "ids"),
    "labels": ("labels",),
    "mask": (
        *("loss_mask", "loss_masks", "completion_mask", "completion_masks", "assistant_masks", "assistant_mask"),
        *("assistant_tokens_mask", "response_mask", "label_mask", "labels_mask", "target_mask", "train_mask"),
    ),
    "attention_mask": ("attention_mask",),
}

CONTENT = frozenset(
    map(
        squashed,
        itertools.chain(
            TEXT,
            CLASSIFIED_TEXT,
            IDS["input_ids"][:1],
            *(CHAT[role] for role in ("messages", "prompt", "completion", "chosen")),
            *(CHOICES[role] for role in ("state", "choices")),
        ),
    )
)
"""The squashed names of fields that hold content. Readers tell a record, or a table's header, by one of these."""
