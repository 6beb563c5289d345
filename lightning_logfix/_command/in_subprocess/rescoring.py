"""`rescore` for a script: evaluates each checkpoint on the whole data set, in fix mode."""

import dataclasses
import os
import re
import sys
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any

import torch
from torch.utils.data import BatchSampler

from lightning_logfix._audit.report.text import brief
from lightning_logfix._callback import LogFix
from lightning_logfix._command.in_subprocess.first_trainer_call import Job
from lightning_logfix._command.in_subprocess.short_run import quieten
from lightning_logfix._command.subprocess_protocol import Request, Result, Scored
from lightning_logfix._patch_tools.apply import replace, wrap
from lightning_logfix._patch_tools.inventory import Patch
from lightning_logfix._utils.random_state import random_state_kept
from lightning_logfix._verify.trials.largest_batch import describe

SEED = 48_271  # for a script that sets none
_NO_SEED = "The script sets no seed. If it splits its data at random, the stored scores are of other samples."


def keep_last_batches() -> None:
    """Turn `drop_last` off in all dataloaders that the script makes, so that each sample counts."""
    stock = BatchSampler.__init__

    @wraps(stock)
    def init(sampler: Any, *args: Any, **kwargs: Any) -> None:
        stock(sampler, *args, **kwargs)
        sampler.drop_last = False

    replace(Patch.COMMAND, BatchSampler, "__init__", init, None)


def rescore(job: Job, request: Request, settings: dict[str, Any], result: Result) -> None:
    """Fill `result` in. Each checkpoint starts from the module as the script has made it."""
    quieten()
    stage, trainer, stock = request.stage, job.trainer, job.lightning.root
    if not job.can_run(stage):
        result.error = (
            f"the script's first call, `{job.stage}`, has no step or no data for the {stage} stage. Give the module or"
            f" the datamodule that stage's dataloader hook, or run a script whose first call is `{stage}`"
        )
        return
    result.notes = job.notes
    monitors = stock.callbacks.Checkpoint, stock.callbacks.EarlyStopping
    others = [callback for callback in trainer.callbacks if not isinstance(callback, monitors)]
    trainer.limit_val_batches = trainer.limit_test_batches = 1.0
    _set_up_as_the_script_would(job)
    before = job.snapshot()
    for number, path in enumerate(request.checkpoints, 1):
        print(f"[{number}/{len(request.checkpoints)}] {path}", file=sys.stderr, flush=True)
        trainer.callbacks = [*others, logfix := _ScoringLogFix(job.logfix, settings)]
        try:
            with random_state_kept(torch.device("cpu")):  # `setup` may split the data at random
                rows = job.run(stage, ckpt_path=request.checkpoints[path], **job.loading)
            scores = {name: float(value) for name, value in trainer.callback_metrics.items() if value.numel() == 1}
            scores |= {
                name: value for row in rows for name, value in row.items() if name in scores
            }  # in full precision
            result.scored.append(Scored(path, scores, *_stored_score(logfix.saved, path)))
            result.notes += [note for note in map(brief, logfix.findings) if note not in result.notes]
        except Exception as error:
            why = "its evaluation fails" if logfix.has_started else "it cannot be loaded"
            result.notes.append(f"{path} was skipped, as {why}: {describe(error)}")
        before.restore()
    result.notes += [_NO_SEED] * (torch.initial_seed() == SEED)
    result.error = None if result.scored else "no checkpoint could be scored"


def _set_up_as_the_script_would(job: Job) -> None:
    """Many a `setup` makes the validation set only for "fit". The datamodule's runs once, as it may be slow."""
    done: set[str] = set()

    def setup(stock: Callable[..., object], stage: str) -> None:
        stock(stage="fit" if (job.stage, stage) == ("fit", "validate") else stage)

    def once(stock: Callable[..., object], **given: Any) -> None:
        if stock.__name__ not in done:
            stock(**given)
            done.add(stock.__name__)

    for owner in filter(None, (job.module, job.datamodule)):
        wrap(Patch.COMMAND, owner, "setup", setup, None)
    for hook in ("prepare_data", "setup") if job.datamodule is not None else ():
        wrap(Patch.COMMAND, job.datamodule, hook, once, None)


class _ScoringLogFix(LogFix):
    """Fix mode with the user's options. It notes what the file's `ModelCheckpoint`s have saved."""

    def __init__(self, own: LogFix | None, settings: dict[str, Any]) -> None:
        super().__init__(**settings)
        options = (own or self)._options
        self._options = dataclasses.replace(options, mode="fix", drop_padding=True, strict=False, verify=False)
        self.saved: Mapping[Any, Any] = {}
        self.has_started = False

    def setup(self, trainer: Any, pl_module: object, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._runs[-1].reporting.is_quiet = True

    def on_validation_start(self, *_: Any) -> None:
        self.saved, self.has_started = self._runs[-1].loaded_rankings, True

    def on_test_start(self, *_: Any) -> None:
        self.on_validation_start()


def _stored_score(rankings: Mapping[Any, Any], path: str) -> tuple[Any, ...]:
    """Return the monitor, mode and score of the `ModelCheckpoint` that has saved this file, if they are known."""
    found, name = [], os.path.basename(path)
    for state_key, state in rankings.items():
        if state.get("monitor"):
            mode = "max" if re.search(r"'mode': 'max'", str(state_key)) else "min"
            ranked = {os.path.basename(file): score for file, score in state["best_k_models"].items()}
            # A file may have been renamed. `last.ckpt` has the score of an earlier save.
            score = ranked.get(name, None if name.startswith("last") else state.get("current_score"))
            found.append((name not in ranked, state["monitor"], mode, None if score is None else float(score)))
    return min(found, key=lambda entry: entry[0])[1:] if found else ()
