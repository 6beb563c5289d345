"""The `verify` function."""

import multiprocessing
import sys
from numbers import Integral
from typing import Literal

from torch.nn import Module

from lightning_logfix._types.options import Options
from lightning_logfix._verify.procedure import SAMPLES, check
from lightning_logfix._verify.result import Outcome, Verification
from lightning_logfix._verify.subject import HOOKS, from_arguments
from lightning_logfix._verify.trials.trainer_setup_and_run import is_trial


def verify(
    module: Module,
    dataloaders: object = None,
    *,
    datamodule: object = None,
    stage: Literal["validate", "test", "train"] = "validate",
    samples: int | None = SAMPLES,
    ranks: int = 1,
) -> Verification:
    """Finds the logged values that depend on how the samples were batched, or shared out among ranks.

    It runs the module's hooks on the same samples as one batch, in your batches and in uneven ones.
    Afterwards the module and the random generators are as they were.

    Args:
        module: The LightningModule. It runs with its last Trainer's device, precision and scoring callbacks.
        dataloaders: As for `Trainer.validate`. By default those of the datamodule, or of the module.
        datamodule: In place of `dataloaders`.
        stage: Which hooks to run: those of "validate", "test" or "train". No optimizer takes a step.
        samples: At most how many to draw from across each dataloader, or None for all.
        ranks: Also run on this many gloo processes. All runs are then on the CPU.

    Returns:
        `.verdicts`, `.reasons`, `.findings` and `.keys`. It prints as a table.
    """
    if stage not in HOOKS:
        raise ValueError(f"verify(stage={stage!r}): choose 'validate' or 'test', or 'train' for the training keys.")
    if samples is not None and not _is_at_least(samples, 2):
        raise ValueError(f"verify(samples={samples!r}): expected a whole number of 2 or more, or None for all.")
    if not _is_at_least(ranks, 1):
        raise ValueError(f"verify(ranks={ranks!r}): expected a whole number of 1 or more.")
    if ranks > 1 and "fork" not in multiprocessing.get_all_start_methods():
        raise ValueError(f"verify(ranks={ranks}) forks, which this system cannot. Use Linux or macOS, or ranks=1.")
    if ranks > 1 and stage == "train":
        raise ValueError(
            f"verify(stage='train', ranks={ranks}): only an evaluation runs on several ranks. Use ranks=1."
        )
    if is_trial(module):
        return Verification.of(Outcome("nothing was checked, as a hook called it while it was running already"))
    subject = from_arguments(module, dataloaders, datamodule, stage, on_cpu=ranks > 1)
    return Verification.of(check(subject, Options(), int(samples or sys.maxsize), int(ranks)))


def _is_at_least(number: object, least: int) -> bool:
    return isinstance(number, Integral) and not isinstance(number, bool) and int(number) >= least
