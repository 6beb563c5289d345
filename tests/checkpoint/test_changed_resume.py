"""Generated fits that resume with something changed, beside stock.

LOGFIX_TEST_RESUMES is the number of programs, and LOGFIX_TEST_SEED the first one's seed.
"""

import os
import random
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean

import pytest
import torch
from support import EPOCH_ONLY, RELEASE, StatefulBatches, callback
from torchmetrics import MeanMetric

from lightning_logfix._known_faults.lab import data

FIRST = int(os.environ.get("LOGFIX_TEST_SEED", "0"))
SEEDS = range(FIRST, FIRST + int(os.environ.get("LOGFIX_TEST_RESUMES", "23")))
EPOCHS, SAMPLES = 4, 12
TRAINING_KEYS = "loss", "total", "metric", "late", "by_hand"
KINDS = "step", "epoch", "validation", "batch_start", "batch_end", "crash", "validation_crash", "max_steps"

pytestmark = pytest.mark.slow


@dataclass(frozen=True)
class Settings:
    batch_size: int
    accumulate: int
    names: dict  # of each key that is logged
    loaders: int  # for validation
    stateful: bool


@dataclass(frozen=True)
class Program:
    before: Settings
    after: Settings
    kind: str  # of checkpoint
    epoch: int
    batch: int  # the checkpoint is saved at this one, or as soon after it as its kind allows
    validations: int  # an epoch
    best_by_step: bool
    seed: int


def generate(seed):
    pick = random.Random(seed)

    def settings():
        names = {key: key for key in (*TRAINING_KEYS, "val") if pick.random() < 0.8}
        return Settings(pick.choice([1, 2, 3, 6]), pick.choice([1, 1, 2, 3]), names, pick.choice([0, 1, 1, 2]), flip())

    def flip():
        return pick.random() < 0.5

    before, other, kind = settings(), settings(), pick.choice(KINDS)
    before = replace(before, loaders=max(before.loaders, int("validation" in kind)))
    other = replace(other, names={key: pick.choice([key, key, f"new_{key}"]) for key in other.names})
    after = replace(before, **dict(pick.sample(sorted(vars(other).items()), pick.randint(1, 3))))
    after = replace(after, stateful=after.stateful or before.stateful)  # Lightning refuses a loader that lost its state
    batch = pick.randrange(SAMPLES // before.batch_size)
    return Program(before, after, kind, pick.randrange(2), batch, pick.choice([1, 2]), flip(), seed)


def samples(rank):
    return [100 * rank + (n + 1) ** 2 for n in range(SAMPLES)]


def score(program, global_step):
    return float(random.Random(f"{program.seed} {global_step}").randrange(10**6))


def model(lab, program, settings, crashes):
    def log(self, key, value, **arguments):
        if key in settings.names:
            self.log(settings.names[key], value, prog_bar=True, **arguments)

    def training_step(self, batch, i):
        if crashes == "crash" and (self.current_epoch, i) == (program.epoch, program.batch):
            raise OSError
        batch = batch + self.current_epoch
        self.trained.append((self.current_epoch, batch.tolist()))
        self.log("always", batch.mean())
        log(self, "loss", batch.mean(), on_step=True, on_epoch=True)
        log(self, "total", batch.sum(), reduce_fx="sum", sync_dist=True, **EPOCH_ONLY)
        for key, metric in (("metric", self.mean), ("by_hand", self.own)):
            if key in settings.names:
                metric.update(batch)
        log(self, "metric", self.mean, **EPOCH_ONLY)

    def on_train_batch_end(self, outputs, batch, i):
        log(self, "late", batch.mean() + self.current_epoch, **EPOCH_ONLY)

    def on_train_epoch_end(self):
        if "by_hand" in settings.names:
            log(self, "by_hand", self.own.compute())
            self.own.reset()

    def validation_step(self, batch, i, dataloader_idx=0):
        if crashes == "validation_crash" and (self.current_epoch, i) == (program.epoch, 1):
            raise OSError
        log(self, "val", batch.mean() + self.current_epoch)
        if dataloader_idx == 0:
            self.log("score", score(program, self.global_step), add_dataloader_idx=False)

    hooks = training_step, on_train_batch_end, on_train_epoch_end, *([validation_step] if settings.loaders else [])
    return lab.module(**{hook.__name__: hook for hook in hooks}, mean=MeanMetric(), own=MeanMetric(), trained=[])


def saver(lab, program, folder):
    """Saves `cut.ckpt` and ends the fit there, as a kill would."""

    def save(self, trainer, module, *_):
        if (trainer.current_epoch, trainer.fit_loop.batch_idx) >= (program.epoch, program.batch):
            trainer.save_checkpoint(folder / "cut.ckpt")
            raise OSError

    def save_whole_step(self, trainer, module, *_):
        if not trainer.fit_loop._should_accumulate():
            save(self, trainer, module)

    if "crash" in program.kind:
        return lab.callbacks.OnExceptionCheckpoint(str(folder), "cut")
    if program.kind.startswith("batch"):
        return callback(**{f"on_train_{program.kind}": save})
    hook = {"step": "on_train_batch_end", "epoch": "on_train_epoch_end", "validation": "on_validation_end"}
    hooks = {hook[program.kind]: save_whole_step if program.kind == "step" else save} if program.kind in hook else {}
    return type("Saver", (lab.callbacks.Checkpoint,), hooks)()


def fit(lab, program, logfix, resumes):
    settings, folder = program.after if resumes else program.before, lab.folder / ("fix" if logfix else "stock")
    batches = SAMPLES // program.before.batch_size
    by_step = max(batches // program.validations // program.before.accumulate, 1) if program.best_by_step else None
    best = lab.checkpoint(dirpath=f"{folder}/best", monitor="score", save_top_k=2, every_n_train_steps=by_step)
    stopper = lab.callbacks.EarlyStopping("score", patience=99, strict=False)
    stops = program.kind == "max_steps" and not resumes
    trainer = lab.trainer(
        *([best, stopper] if settings.loaders else []),
        *([] if resumes else [saver(lab, program, folder)]),
        logfix=logfix,
        max_epochs=EPOCHS,
        max_steps=(program.epoch * batches + program.batch) // settings.accumulate + 1 if stops else -1,
        accumulate_grad_batches=settings.accumulate,
        val_check_interval=1 / program.validations,
    )
    module = model(lab, program, settings, None if resumes else program.kind)
    loader = (StatefulBatches if settings.stateful else data)(samples(lab.rank), settings.batch_size)
    validation = [data([10 * n, 10 * n + 2]) for n in range(settings.loaders)] or None
    with suppress(*([] if resumes else [OSError])):
        trainer.fit(module, loader, validation, ckpt_path=folder / "cut.ckpt" if resumes else None)
    if stops:
        trainer.save_checkpoint(folder / "cut.ckpt")
    return trainer


def outcome(program, logfix, lab):
    trainer = fit(lab, program, logfix, resumes=True)
    kept = trainer.checkpoint_callback.best_k_models if program.after.loaders else {}
    return {
        "rows": lab.rows,
        "global_step": trainer.global_step,
        "trained": trainer.lightning_module.trained,
        "names": {*trainer.callback_metrics, *trainer.logged_metrics, *trainer.progress_bar_metrics},
        "best": [(torch.load(path, weights_only=True)["global_step"], float(kept[path])) for path in kept],
        "files": all(Path(path).exists() for path in kept),
    }


def tags(settings):
    """Each tag that a whole epoch gives, with its key."""
    found = {name: key for key, name in settings.names.items() if key != "val"}
    if "loss" in settings.names:
        found |= {f"{settings.names['loss']}_{level}": "loss" for level in ("step", "epoch")}
    if "val" in settings.names:
        suffixes = [""] if settings.loaders == 1 else [f"/dataloader_idx_{n}" for n in range(settings.loaders)]
        found |= {settings.names["val"] + suffix: "val" for suffix in suffixes}
    return found | ({"score": "score"} if settings.loaders else {})


def values(rows, tag, epoch):
    return [row[tag] for _, row in rows if tag in row and row.get("epoch") == epoch]


def check_whole_epoch(program, rows, epoch, ranks):
    settings = program.after
    size = settings.batch_size * settings.accumulate
    steps = [fmean(samples(0)[i : i + size]) + epoch for i in range(0, SAMPLES, size)]
    numbers = [number + epoch for rank in range(ranks) for number in samples(rank)]
    assert values(rows, "always", epoch) == pytest.approx(steps), epoch
    for tag, key in tags(settings).items():
        if key == "val":
            right = [(11 if tag.endswith("_1") else 1) + epoch] * program.validations
        elif key == "loss" and not tag.endswith("_epoch"):
            right = steps if tag.endswith("_step") else []
        else:
            right = [sum(numbers) if key == "total" else fmean(numbers)]
        assert key == "score" or values(rows, tag, epoch) == pytest.approx(right), (tag, epoch)


def check(program, stock, fixed, ranks=1):
    rows, trained = fixed["rows"], fixed["trained"]
    assert (fixed["global_step"], trained) == (stock["global_step"], stock["trained"])
    assert trained[-1][0] == EPOCHS - 1
    later = range(program.epoch + 1, EPOCHS)
    whole = [e for e in later if [n - e for at, batch in trained if at == e for n in batch] == samples(0)]
    for epoch in whole:
        check_whole_epoch(program, rows, epoch, ranks)
    assert EPOCHS - 1 in whole
    xs = [x for x, row in rows if "always" in row]
    assert xs == sorted(xs)

    # A removed key may have values only of what ran wholly before the checkpoint.
    removed = tags(program.before).keys() - tags(program.after).keys()
    assert not removed & fixed["names"]
    again = 1 if RELEASE < (2, 5) else 0  # the checkpoint's last batch runs a second time, and does not count
    for epoch in {epoch for epoch, _ in trained[again:]}:
        assert not [tag for tag in removed if not tag.endswith("_step") and values(rows, tag, epoch)], epoch

    # A file is kept for a right reason if its score is that of its own weights.
    assert fixed["files"]
    for step, kept in stock["best"]:
        if kept == score(program, step) and (step, kept) not in fixed["best"]:
            assert len({found for _, found in fixed["best"] if found <= kept}) == 2, (stock["best"], fixed["best"])


def both_first_parts(program, lab):
    for logfix in (False, True):
        fit(lab, program, logfix, resumes=False)


def both_outcomes(program, lab):
    return [outcome(program, logfix, lab) for logfix in (False, True)]


@pytest.mark.parametrize("seed", SEEDS)
def test_resume_with_changed_settings(lab, seed):
    program = generate(seed)
    print(program)
    both_first_parts(program, lab)
    check(program, *both_outcomes(program, lab))


@pytest.mark.parametrize(("before", "after", "kind"), [(1, 2, "step"), (2, 1, "batch_end"), (2, 3, "crash")])
def test_resume_on_other_ranks_with_other_keys_and_batches(lab, on_ranks, before, after, kind):
    names = {key: key for key in (*TRAINING_KEYS, "val")}
    old = Settings(2, 2, names, 1, False)
    new = Settings(3, 1, {"loss": "new_loss", "total": "total", "metric": "metric", "val": "val"}, 2, False)
    program = Program(old, new, kind, 0, 2, 1, False, FIRST)

    def on(ranks, part):
        return part(program, lab) if ranks == 1 else on_ranks(partial(part, program), ranks, folder=lab.folder)[0]

    on(before, both_first_parts)
    check(program, *on(after, both_outcomes), ranks=after)
