"""Makes TRL's RewardTrainer take loaders of pairs."""

from tokenloom.adapters.pairs import WithPairs


class WithReward(WithPairs):
    """A reward model scores each whole side, so it gets no loss mask. A kept `margin` is passed on."""

    _sequence_keys = ("input_ids", "attention_mask")
    _column_keys = ("margin",)
