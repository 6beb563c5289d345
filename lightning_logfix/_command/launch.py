"""Runs the user's script in a new process, and afterwards removes the files that it has made."""

import os
import pickle
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from lightning_logfix._command.subprocess_protocol import CREATED, REQUEST, RESULT, Request, Result
from lightning_logfix._factory import IN_COMMAND

_HOME = str(Path(__file__).parents[2])
_OF_LAUNCHERS = ("SLURM_", "TORCHELASTIC_", "LOCAL_RANK", "GROUP_RANK", "NODE_RANK", "RANK", "WORLD_SIZE")
_SETTINGS = {
    IN_COMMAND: "1",
    "PYTHONDONTWRITEBYTECODE": "1",
    "TORCHDYNAMO_DISABLE": "1",  # compiling would take longer than all the rest
    "WANDB_MODE": "disabled",
    "NEPTUNE_MODE": "debug",
    "COMET_MODE": "disabled",
    "COMET_START_ONLINE": "0",
    "CLEARML_OFFLINE_MODE": "1",
    "MLFLOW_ALLOW_FILE_STORE": "true",
}


def run_script(request: Request) -> Result:
    """Run the script up to its Trainer's first call. What it prints goes to standard error."""
    with TemporaryDirectory(prefix="logfix-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        (folder / REQUEST).write_bytes(pickle.dumps(request))
        environment = {key: value for key, value in os.environ.items() if not key.startswith(_OF_LAUNCHERS)}
        environment |= {**_SETTINGS, "TMPDIR": name, "MLFLOW_TRACKING_URI": (folder / "mlruns").as_uri()}
        environment.setdefault("PYTHONHASHSEED", "0")
        # The working directory must not come first on the path, as it does not for `python script.py`.
        entry = f"from {__package__}.in_subprocess.main import main; main()"
        start = f"import sys; sys.path[:] = sys.path[1:] + [{_HOME!r}]; {entry}"
        process = subprocess.Popen([sys.executable, "-c", start, name], stdout=2, env=environment)
        try:
            status = process.wait()
        finally:
            if process.poll() is None:
                end_with_children(psutil.Process(process.pid))
                process.wait()
            _remove_created(folder / CREATED)
        if not (folder / RESULT).exists():
            return Result(error=f"the script's process ended with status {status} before it had a result")
        return pickle.loads((folder / RESULT).read_bytes())


def end_with_children(process: psutil.Process) -> None:
    """Kill a process, after those that it has started, such as a DataLoader's workers."""
    with suppress(psutil.NoSuchProcess):
        for child in process.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.kill()
        process.kill()


def _remove_created(journal: Path) -> None:
    """Remove the paths in the journal, the deepest first. A folder in which another job has put a file stays."""
    paths = set(journal.read_bytes().split(b"\0")[:-1]) if journal.exists() else set()
    for path in sorted(map(os.fsdecode, paths), key=len, reverse=True):
        with suppress(OSError):
            if path.endswith(os.sep):  # the script has moved a whole folder here
                shutil.rmtree(path)
            elif os.path.isdir(path) and not os.path.islink(path):
                os.rmdir(path)
            else:
                os.unlink(path)
