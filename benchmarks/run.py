"""Runs every benchmark: `python benchmarks/run.py [--device cuda] [--json] [names]`."""

import argparse
import contextlib
import io
import json
import logging
import os
import platform
import sys
import tempfile
import warnings
from pathlib import Path

import audit_cost
import counts
import lightning
import many_ranks
import per_key
import ranks
import setups
import torch
import whole_steps

BENCHMARKS = {
    "setups": setups.real_setups,
    "background": setups.background_writes,
    "many-names": audit_cost.many_names,
    "per-key": per_key.cost_per_key,
    "peers": per_key.peers,
    "scaling": per_key.scaling,
    "idle": whole_steps.idle_fit,
    "compiled": whole_steps.compiled_step,
    "transformer": whole_steps.transformer,
    "ranks": ranks.two_ranks,
    "many-ranks": many_ranks.simulated_ranks,
    "operations": counts.operations,
    "host-reads": counts.host_reads,
    "memory": counts.memory,
}


def hardware(device):
    if device == "cuda":
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if line.startswith("model name")] if info.exists() else []
    return names[0].partition(": ")[2] if names else platform.processor()


@contextlib.contextmanager
def aside():
    """Keeps the fits' reports out of the terminal and the working directory."""
    before = Path.cwd()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        os.chdir(folder)
        try:
            yield
        finally:
            os.chdir(before)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(BENCHMARKS)}")
    parser.add_argument("--device", choices=["cpu", "cuda", "mps"], default="cpu")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--rounds", type=int, default=15, help="turns of each contender; slow ones take a third")
    settings = parser.parse_args()
    if unknown := set(settings.names) - set(BENCHMARKS):
        parser.error(f"no benchmark {', '.join(sorted(unknown))}; choose from {', '.join(BENCHMARKS)}")
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    about = {"device": hardware(settings.device), "torch": torch.__version__, "lightning": lightning.__version__}
    if not settings.json:
        print(", ".join(f"{name} {value}" for name, value in about.items()))
    tables = []
    for name in settings.names or BENCHMARKS:
        print(f"running {name}", file=sys.stderr)
        with aside():
            results = BENCHMARKS[name](settings)
        for table in results:
            tables.append(table._asdict())
            if not settings.json:
                print(f"\n{table}", flush=True)
    if settings.json:
        print(json.dumps({**about, "rounds": settings.rounds, "tables": tables}, indent=2))


if __name__ == "__main__":
    main()
