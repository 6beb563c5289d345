"""The `callbacks_factory` entry point. Lightning calls it for every Trainer, so it imports next to nothing."""

import os
import sys

IN_COMMAND = "LOGFIX_IN_COMMAND"  # set for the script that `verify` or `rescore` runs, and so for what that starts


def callbacks() -> list[object]:
    """Return a list with the callback that the `LOGFIX` variable asks for, or an empty one."""
    if IN_COMMAND in os.environ and "lightning_logfix._command.in_subprocess.main" not in sys.modules:
        sys.exit("lightning-logfix: a Trainer in another process would really run. Name that process's script instead.")
    if not os.environ.get("LOGFIX", "").strip():
        return []
    from lightning_logfix import _env_and_pyproject
    from lightning_logfix._callback import LogFixFromEnvironment

    if (words := _env_and_pyproject.from_variable()) is None:
        return []
    return [LogFixFromEnvironment(**_env_and_pyproject.joined(_env_and_pyproject.from_file(), words))]
