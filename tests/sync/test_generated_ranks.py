"""Generated programs on several ranks: whatever stock finishes, LogFix finishes.

For a wider search, set `LOGFIX_TEST_SEEDS=100:400` and pass `-s --timeout=0`.
"""

import os
import random
from dataclasses import replace
from functools import partial

import pytest
from differential.generator import generate
from differential.running import from_start
from sync.in_turn import in_turn

from lightning_logfix._known_faults.isolate import Failure

pytestmark = pytest.mark.slow
SEEDS = range(*map(int, os.environ.get("LOGFIX_TEST_SEEDS", "61:73").split(":")))
HOOKS = ["on_train_start", "on_before_optimizer_step", "on_train_end", "on_validation_end", "on_test_epoch_end"]
HOOKS += [
    f"on_{s}_{part}_{end}" for s in ("train", "validation") for part in ("batch", "epoch") for end in ("start", "end")
]


def program_for(seed, ranks):
    """With only calls that stock accepts, and no option that asks for an error."""
    program, dice = generate(seed, ranks, "audit"), random.Random(seed)
    return replace(
        program,
        options={name: value for name, value in program.options.items() if name != "strict" and value != "raise"},
        bar=dice.choice([None, "tqdm", "rich"]),
        cut=None if program.cut and program.cut.kind == "crash" else program.cut,
        on_rank_zero=tuple((dice.choice(HOOKS), act) for act in ("read", "dump", "dump") if dice.random() < 0.6),
    )


def run(program, lab):
    seen = from_start(program, lab)
    if seen["error"]:
        raise RuntimeError(f"{seen['error']}: {seen['error text']}")
    return seen


def what_must_match(program):
    if program.mode == "audit":
        return "weight", "global_step", "lr", "rows", "tensorboard rows", "checkpoints", "best", "results", "reads"
    # A monitor that is given the right value may stop the run, or lower the rate, at another time.
    return () if {"early stopping", "plateau"} & dict(program.monitors).keys() else ("weight", "global_step", "lr")


def differences(program, stock, ours):
    if isinstance(ours, Failure):
        return [ours.details]
    return [
        f"rank {rank}, {name}: {before.get(name)} in stock, and {after.get(name)}"
        for rank, (before, after) in enumerate(zip(stock, ours, strict=True))
        for name in what_must_match(program)
        if text(before.get(name)) != text(after.get(name))
    ]


def text(value):
    """In which NaN equals NaN."""
    return repr(sorted(value) if isinstance(value, set) else value)


@pytest.mark.parametrize("ranks", [2, 3])
def test_logfix_finishes_what_stock_finishes(tmp_path, ranks):
    pytest.importorskip("rich")
    programs = [program_for(seed, ranks) for seed in SEEDS if (seed % 3 == 2) == (ranks == 3)]
    # Stock hangs on some. A wait that a busy machine cuts short only leaves one more program out.
    stock = in_turn([partial(run, program) for program in programs], tmp_path, ranks, fix=False, patience=3)
    finished = [(program, seen) for program, seen in zip(programs, stock, strict=True) if not isinstance(seen, Failure)]
    print(f"Stock finished {len(finished)} of {len(programs)} programs on {ranks} ranks.")
    pairs = [(replace(program, mode=mode), seen) for program, seen in finished for mode in ("audit", "fix")]
    ours = in_turn([partial(run, program) for program, _ in pairs], tmp_path, ranks, patience=15)
    reports = [
        "\n".join([program.describe(), *found])
        for (program, before), after in zip(pairs, ours, strict=True)
        if (found := differences(program, before, after))
    ]
    assert not reports, "\n\n".join(reports)
    assert len(finished) >= len(programs) / 3
