"""Programs in files of their own, so that a fix can be applied to them as it is printed."""

import importlib.util
import itertools
import textwrap

from applying import Script, is_comment
from support import NAMESPACE

HEADER = f"""\
import time
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics import MaxMetric, MeanMetric, MetricCollection, MinMetric
from torchmetrics.classification import BinaryAccuracy, BinaryAUROC, BinaryRecall
from torchmetrics.functional.classification import binary_auroc, binary_f1_score

import {NAMESPACE} as L


class Model(L.LightningModule):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.0)

    def __init__(self):
        super().__init__()
        self.zero = nn.Parameter(torch.zeros(()))
"""
_numbers = itertools.count()


def program(init="", step="", end="", more="", stage="validation"):
    """A module with these lines in `__init__`, in a stage's step and at the end of its epoch, and more methods."""
    hook = "train" if stage == "training" else stage
    parts = [
        (init, 8),
        (f"def {stage}_step(self, batch, batch_idx, dataloader_idx=0):", 4),
        (step, 8),
        ("return self.zero * 1", 8),
        (f"def on_{hook}_epoch_end(self):", 4),
        (end or "pass", 8),
        (more, 4),
    ]
    if stage != "training":
        parts.append(("def training_step(self, batch, batch_idx):\n    return self.zero * 1", 4))
    return HEADER + "\n".join(textwrap.indent(textwrap.dedent(text).strip("\n"), " " * by) for text, by in parts) + "\n"


def model_of(source, folder):
    path = folder / f"program_{next(_numbers)}.py"
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.Model()


def mended(source, findings):
    script, waiting = Script(source).fixed(findings)
    assert not waiting
    return script.source


def run(lab, source, loaders, mode, stage="validation", verify=False, **arguments):
    """The last value of each key, and the findings."""
    trainer, model = lab.trainer(logfix={"mode": mode, "verify": verify}, **arguments), model_of(source, lab.folder)
    if stage == "training":
        trainer.fit(model, loaders)
    else:
        trainer.validate(model, loaders, verbose=False)
    return {name: value.item() for name, value in trainer.callback_metrics.items()}, list(lab.logfix.findings)


def hints(findings):
    """The rule and the key of each. All must be hints: one line, with no code and no numbers."""
    for f in findings:
        assert (f.certain, f.logged, f.correct, f.edits, "\n" in f.message) == (False, None, None, (), False)
        assert is_comment(f.fix) and "To measure it" in f.message
    return [(finding.rule, finding.key) for finding in findings]
