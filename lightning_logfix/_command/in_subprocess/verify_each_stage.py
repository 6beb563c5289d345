"""`verify` for a script: runs a few short epochs under the audit, and measures each stage that can be reached."""

import dataclasses
import math
import os
from typing import Any

import torch

from lightning_logfix._callback import LogFix
from lightning_logfix._command.in_subprocess.first_trainer_call import Job
from lightning_logfix._command.in_subprocess.short_run import LIMITS, SECONDS, Clock, quieten, run_briefly, shorten
from lightning_logfix._command.subprocess_protocol import Measured, Request, Result
from lightning_logfix._lightning.run.base import Run
from lightning_logfix._types.findings import Finding, Revision
from lightning_logfix._verify.after_run import outcome_of
from lightning_logfix._verify.procedure import SAMPLES
from lightning_logfix._verify.result import Outcome
from lightning_logfix._verify.revise_audit_findings import revise
from lightning_logfix._verify.subject import Subject, from_run
from lightning_logfix._verify.trials.largest_batch import describe

_EVALUATIONS, _FEWEST = 14, 16  # of the samples in one measurement; and the fewest samples
_CONSTANT = "it is the same in every batch; if that is an untrained model's score, pass --checkpoint"


def measure(job: Job, request: Request, settings: dict[str, Any], result: Result) -> None:
    """Fill `result` in. A stage that fails is a note, unless it is the one that the script has called."""
    quieten()
    result.callbacks = sorted(type(callback).__name__ for callback in job.trainer.callbacks)
    result.places, result.has_logfix, result.notes = job.places, job.logfix is not None, job.notes
    logfix = _MeasuringLogFix(job, request, settings, result)
    job.trainer.callbacks += [logfix, logfix.clock]
    shorten(job.trainer)
    _note_missing_data(job)
    has_validated = False
    for stage in filter(job.can_run, ("train", "validate", "test")):
        if stage == "validate" and has_validated:
            continue
        try:
            run_briefly(job, stage, logfix.limits)
            has_validated |= stage == "train" and job.trainer.enable_validation
        except Exception as error:
            if stage == job.stage.replace("fit", "train"):
                raise
            job.notes.append(f"The {stage} stage was not checked, as it fails here with {describe(error)}.")
        known = {(finding.rule, finding.key) for finding in result.findings}
        result.findings += [f for f in logfix.findings if (f.rule, f.key) not in known and _holds(f, result)]
    if not (any(finding.certain for finding in result.findings) or any(key.is_checked for key in result.keys.values())):
        reasons = dict.fromkeys(key.reason for key in result.keys.values())
        result.error = "; ".join(reasons) or "the script logs no epoch value in any stage that could be reached"


def _note_missing_data(job: Job) -> None:
    """Say which stages have a step, and no data in the script's first call. A test can borrow the validation's."""
    validation = job.loaders.get("validate")
    if job.has_step("test") and not job.can_run("test") and validation is not None and job.datamodule is None:
        loaders = job.lightning.module("utilities.combined_loader").CombinedLoader(validation).flattened
        if not any(getattr(loader, "drop_last", False) for loader in loaders):  # or the test would get the blame
            job.loaders["test"] = validation
            job.notes.append("The test keys were measured on the validation data.")
    for stage in ("validate", "test"):
        if job.has_step(stage) and not job.can_run(stage):
            job.notes.append(f"The {stage} stage was not checked, as the script's `{job.stage}` has no data for it.")


def _holds(finding: Finding, result: Result) -> bool:
    """Tell whether a finding is the script's. The first few batches may lack a class, and so give a NaN."""
    values = (key.value for (stage, name), key in result.keys.items() if name == finding.key and stage != "train")
    return finding.rule != "nonfinite-value" or not any(value is not None and math.isfinite(value) for value in values)


class _MeasuringLogFix(LogFix):
    """Has the options of the script's own LogFix, or else audits. When a run ends, it measures the run's stages."""

    def __init__(self, job: Job, request: Request, settings: dict[str, Any], result: Result) -> None:
        super().__init__(**settings)
        own = self._options if job.logfix is None else job.logfix._options
        ignore = (*own.ignore, *self._options.ignore)
        self._options = dataclasses.replace(own, ignore=ignore, strict=False, verify=True, writes="inline")
        self._job, self._request, self._result, self.clock = job, request, result, Clock(job.trainer)
        self.limits = {stage: getattr(job.trainer, name) for stage, name in LIMITS.items()}
        self._trained = request.checkpoint or (job.checkpoint if os.path.isfile(str(job.checkpoint)) else None)
        result.mode = own.mode

    def setup(self, trainer: Any, pl_module: object, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._runs[-1].reporting.is_quiet = True

    def on_fit_start(self, *_: Any) -> None:
        self._load_checkpoint()

    def on_validation_start(self, trainer: Any, *_: Any) -> None:
        if trainer.state.fn != "fit":
            self._load_checkpoint()

    def on_test_start(self, *_: Any) -> None:
        self._load_checkpoint()

    def _load_checkpoint(self) -> None:
        if self._trained is not None:
            job = self._job
            checkpoint = job.trainer.strategy.load_checkpoint(self._trained, **job.loading)
            job.module.on_load_checkpoint(checkpoint)
            job.module.load_state_dict(checkpoint["state_dict"], getattr(job.module, "strict_loading", True))

    def _settle_weights(self) -> None:
        """Undo the short training of a checkpoint's weights, or take those that an earlier run has measured."""
        path, weights = self._request.weights, dict(self._job.module.named_parameters())
        weights |= dict(self._job.module.named_buffers())
        if self._trained is not None:
            self._load_checkpoint()
        elif path is not None and os.path.exists(path):
            for name, saved in torch.load(path, weights_only=True).items():
                if name in weights and weights[name].shape == saved.shape and not weights[name].is_inference():
                    weights[name].data.copy_(saved)
        elif path is not None:
            torch.save({name: weight.detach() for name, weight in weights.items()}, path)

    def _verify(self, run: Run) -> Revision:
        revision, request, result = Revision(), self._request, self._result
        self._settle_weights()
        for subject in from_run(run):
            stage = subject.stage
            subject = dataclasses.replace(subject, is_real_run=False, logged={}, limit=self.limits[stage])
            samples = result.samples[stage] = request.samples.get(stage) or self._affordable(subject)
            outcome = outcome_of(subject, run.options, samples, 1 if subject.training else request.ranks)
            _leave_constants_unchecked(outcome)
            revise(run, outcome, revision)
            result.tables.append(outcome.table())
            for tag, j in outcome.by_tag().items():
                is_checked = j.verdict in ("stable", "unstable") or j.settles
                result.keys[stage, tag] = Measured(
                    j.verdict, j.reason, j.replayed, None if j.is_arbitrary else j.as_one, is_checked
                )
        result.notes += [f"LogFix's check {name!r} failed, so it found nothing." for name in run.auditor.failed]
        return revision

    def _affordable(self, subject: Subject) -> int:
        """Return the most samples, as a power of two, whose measurement fits into the time."""
        loaders: Any = subject.dataloaders
        sizes = (getattr(getattr(loader, "batch_sampler", None), "batch_size", None) for loader in loaders.flattened)
        size = min(filter(None, sizes), default=_FEWEST)
        seconds, samples = self.clock.fastest.get(subject.stage, 0) / size * len(loaders.flattened), SAMPLES
        while samples > max(_FEWEST, 2 * size) and samples * seconds * _EVALUATIONS > SECONDS:
            samples //= 2
        return samples


def _leave_constants_unchecked(outcome: Outcome) -> None:
    for key_id, judgement in outcome.judged.items():
        if judgement.verdict == "stable" and judgement.is_constant:
            outcome.judged[key_id] = judgement._replace(verdict="unchecked", reason=_CONSTANT, as_one=None)
