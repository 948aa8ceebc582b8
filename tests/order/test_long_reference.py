"""Long runs against their reference, and `plan` and `find` against their batches."""

import collections
import json
import random

import long_run_reference
import numpy as np
import order_reference as reference
import pytest
from counting import BOS, plain
from order.long_runs import random_recipe
from order.test_reference import small_blocks  # noqa: F401 (a fixture)

import tokenloom as tl
from tokenloom.inspect.find_rows import Tracer, Wanted
from tokenloom.inspect.plan import make_plan
from tokenloom.order import ramps

pytestmark = [pytest.mark.slow_except(10), pytest.mark.filterwarnings("ignore::tokenloom.TokenloomWarning")]
SEEDS = range(60)


@pytest.fixture(autouse=True)
def few_stairs(monkeypatch, small_blocks):  # noqa: F811
    for module in (ramps, long_run_reference):
        monkeypatch.setattr(module, "SHARE_STAIRS", 4)
        monkeypatch.setattr(module, "SIZE_STAIRS", 7)


@pytest.mark.parametrize("seed", SEEDS)
def test_batches_equal_the_reference_over_resumes_on_other_numbers_of_ranks(corpora, seed):
    recipe = random_recipe(corpora, seed)
    steps = long_run_reference.run(recipe, corpora.data(recipe), BOS)
    segmented = any(source.get("isolate", True) for source in recipe["sources"].values())
    rng = random.Random(seed)
    state = None
    for end in sorted({*rng.sample(range(1, len(steps) + 1), 2), len(steps)}):
        world_size = rng.choice([1, 2, 3])
        rank = rng.randrange(world_size)
        loader = tl.Loader(recipe, rank=rank, world_size=world_size, tensors="numpy")
        assert len(loader) == len(steps)
        if state:
            loader.load_state_dict(state)
        for batch in loader:
            step = steps[batch.step]
            assert plain(batch) == reference.batch(step, rank, world_size, "shifted", segmented)
            assert (batch.epoch, batch.num_targets) == (step.epoch, sum(row.targets for row in step.rows))
            if batch.step + 1 == end:
                break
        state = json.loads(json.dumps(loader.state_dict()))
        jump = rng.randrange(len(steps))
        assert plain(loader[jump]) == reference.batch(steps[jump], rank, world_size, "shifted", segmented)


@pytest.mark.parametrize("seed", SEEDS[:30])
def test_plan_and_find_agree_with_the_batches(corpora, seed):
    recipe = random_recipe(corpora, seed) | {"skip_steps": ["3-5"], "assign": "nearby" if seed % 2 else None}
    loader = tl.Loader(recipe, tensors="numpy")
    batches = list(loader)
    plan = make_plan(recipe, periods=4)
    for period in [plan.run, *plan.phases, *plan.timeline]:
        own = [batch for batch in batches if period.first_step <= batch.step < period.end_step]
        assert period.served.positions == sum(batch["targets"].size for batch in own)
        for name, figures in period.sources.items():
            rows = [
                row for batch in own for row, one in zip(batch["targets"], batch.sources, strict=True) if one == name
            ]
            assert (figures.served.rows, figures.served.targets) == (len(rows), sum((row >= 0).sum() for row in rows))

    inputs = collections.defaultdict(collections.Counter)
    for batch in batches:
        for segment in batch.segments:
            inputs[segment.source, segment.document][batch.step, segment.row] += segment.count
    run = loader.cursor.run
    tracer = Tracer(run.order, 0, len(loader))
    for name, document in random.Random(seed).sample(sorted(inputs), min(6, len(inputs))):
        number = run.order.names.index(name)
        start, length = (int(one[0]) for one in run.sources[number].index.spans(np.array([document])))
        found, _ = tracer.appearances(Wanted(number, start, start + length, start), 10_000)
        assert {(one.step, one.row): one.inputs for one in found if one.fate == "served"} == inputs[name, document]
