"""Imports the helpers of the `check` command from whichever copy of the package is being compared."""

from importlib import import_module
from pathlib import Path

import lightning_logfix


def helper(name):
    is_old = (Path(lightning_logfix.__file__).parent / "_regression" / "lab.py").exists()  # as in 0.1.0 and 0.2.0
    return import_module(f"lightning_logfix.{'_regression' if is_old else '_known_faults'}.{name}")
