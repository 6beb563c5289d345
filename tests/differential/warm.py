"""Imported by the process that programs fork from. A first fit's lazy imports take longer than a program."""

import gc
import logging
import os
import tempfile
import warnings
from pathlib import Path

import torch
from differential import generator, running  # noqa: F401
from differential.either_copy import helper

import lightning_logfix

Lab, data = helper("lab").Lab, helper("lab").data
torch.set_num_threads(1)
for _name in lightning_logfix.__all__:
    getattr(lightning_logfix, _name)
with tempfile.TemporaryDirectory() as _folder, warnings.catch_warnings():
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    _lab = Lab(os.environ["LOGFIX_TEST_NAMESPACE"], Path(_folder), fix=False)  # stock, so LogFix's state stays fresh
    _lab.trainer(_lab.checkpoint()).fit(_lab.module(), data(1))
gc.freeze()  # or each fork's first collection copies the whole heap
