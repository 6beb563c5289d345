"""Runs generated programs under two copies of the package, and shows where a user would see a difference.

    python tests/differential/compare.py main --seeds 0:300
    python tests/differential/compare.py main --seeds 0:60 --ranks 2 --cross

Another Lightning release on PYTHONPATH serves both sides. The old side's results are kept in the temporary folder.
"""

import argparse
import hashlib
import io
import math
import os
import pickle
import subprocess
import sys
import tarfile
import tempfile
import textwrap
import time
from collections import Counter
from importlib.metadata import version
from itertools import zip_longest
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
PACKAGE = "lightning_logfix"
ABSENT = type("Absent", (), {"__repr__": lambda _: "nothing"})()


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("old", metavar="REV_OR_FOLDER", help="a git revision, or a folder that holds the package")
    add("--new", default=str(ROOT), metavar="FOLDER", help="default: this checkout")
    add("--seeds", default="0:100", metavar="A:B", help="from A up to, not including, B")
    add("--only", type=int, metavar="SEED", help="one seed, with all its differences")
    add("--ranks", type=int, choices=(1, 2, 3), default=1)
    add("--mode", choices=("fix", "audit"), help="default: each seed draws its own")
    namespaces = "lightning.pytorch", "pytorch_lightning"
    add("--namespace", choices=namespaces, default=os.environ.get("LOGFIX_TEST_NAMESPACE", namespaces[0]))
    add("--cross", action="store_true", help="the new copy resumes the old one's checkpoints; skips seeds with none")
    add("--ignore", action="append", default=[], metavar="PART", help="leave out a part, such as warnings or reads")
    add("--patience", type=float, default=3, metavar="SECONDS", help="in one collective, before it counts as a hang")
    return parser.parse_args()


def locate(name, scratch):
    if (Path(name) / PACKAGE).is_dir():
        return Path(name).resolve()
    exported = subprocess.run(["git", "-C", ROOT, "archive", name, PACKAGE], capture_output=True)
    if exported.returncode:
        sys.exit(f"{name} is neither a folder with {PACKAGE} nor a revision: {exported.stderr.decode().strip()}")
    folder = Path(tempfile.mkdtemp(dir=scratch))
    with tarfile.open(fileobj=io.BytesIO(exported.stdout)) as archive:
        archive.extractall(folder, **({"filter": "data"} if hasattr(tarfile, "data_filter") else {}))
    return folder


def cache_for(copy, options, release):
    """By content, so that a folder that has changed is not taken for its former self."""
    settings = release, version("torch"), version("torchmetrics"), options.namespace, options.ranks, options.mode
    digest = hashlib.sha256(repr((*settings, options.patience, sys.version)).encode())
    for path in (*sorted((copy / PACKAGE).rglob("*.py")), *sorted(set(HERE.glob("*.py")) - {HERE / "compare.py"})):
        digest.update(path.read_bytes())
    home = Path(tempfile.gettempdir()) / f"logfix-differential-{os.getuid()}"
    home.mkdir(mode=0o700, exist_ok=True)
    if home.stat().st_uid != os.getuid():  # it holds pickles
        sys.exit(f"{home} belongs to another user")
    return home / digest.hexdigest()[:16]


def run_side(label, copy, seeds, out, options, scratch, cuts=None):
    """Each seed's description and observations. Only those that `out` lacks are run."""
    out.mkdir(exist_ok=True)
    missing = [seed for seed in seeds if not (out / f"{seed}.pickle").exists()]
    started = time.monotonic()
    if missing:
        overlay = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
        environment = {
            **{name: value for name, value in os.environ.items() if name != "LOGFIX"},
            "PYTHONPATH": os.pathsep.join([str(copy), *overlay, str(HERE.parent)]),
            "PYTHONHASHSEED": "0",
            "LOGFIX_TEST_NAMESPACE": options.namespace,
        }
        task = {**vars(options), "copy": copy, "seeds": missing, "out": out, "cuts": cuts, "retry": label == "new"}
        command = [sys.executable, "-m", "differential.side"]
        # Not from the checkout, because the working directory comes first on the path.
        if subprocess.run(command, input=pickle.dumps(task), env=environment, cwd=scratch).returncode:
            sys.exit(f"The {label} side could not run.")
    print(f"{label}: ran {len(missing)} of {len(seeds)} in {time.monotonic() - started:.0f} s", flush=True)
    return {seed: pickle.loads((out / f"{seed}.pickle").read_bytes()) for seed in seeds}


def differences(old, new, path):
    if isinstance(old, dict) and isinstance(new, dict):
        for name in {**old, **new}:
            yield from differences(old.get(name, ABSENT), new.get(name, ABSENT), f"{path}[{name!r}]")
    elif isinstance(old, list) and isinstance(new, list):
        for index, pair in enumerate(zip_longest(old, new, fillvalue=ABSENT)):
            yield from differences(*pair, f"{path}[{index}]")
    elif isinstance(old, set) and isinstance(new, set):
        for label, entries in (("old", old - new), ("new", new - old)):
            yield from (f"{path}: only {label} has {entry!r}" for entry in sorted(entries))
    elif not same(old, new):
        yield f"{path}: old {old!r}, new {new!r}"


def same(old, new):
    if type(old) is not type(new):
        return False
    if isinstance(old, tuple | list):
        return len(old) == len(new) and all(map(same, old, new))
    if isinstance(old, float):  # the order of a sum may change
        return math.isclose(old, new, rel_tol=1e-12) or (math.isnan(old) and math.isnan(new))
    return old == new


def curves(rows):
    found = {}
    for x, row in rows:
        for tag, value in row.items():
            found.setdefault(tag, []).append((x, value))
    return found


def compare(old, new, ignored):
    """(part, line) for each difference."""
    for phase, ranks in new.items():
        if ranks == "hangs":
            yield "hangs", f"{phase}: only the new copy hangs or dies"
            continue
        for rank, (before, after) in enumerate(zip(old[phase], ranks, strict=True)):
            before, after = before or {}, after or {}
            # The error first, because it explains the rest.
            for part in sorted({*before, *after} - {"error text", *ignored}, key=lambda p: (p != "error", p)):
                pair = before.get(part, ABSENT), after.get(part, ABSENT)
                path = f"{phase}, rank {rank}, {part}"
                lines = list(differences(*pair, path))
                if lines and part.endswith("rows") and ABSENT not in pair:
                    lines = list(differences(*map(curves, pair), path)) or [f"same curves, but {lines[0]}"]
                if lines and part in ("error", "failure"):
                    lines[0] += f" ({(after.get('error text') or before.get('error text', ''))[-300:]})"
                yield from ((part, line) for line in lines)


def outcome(seen):
    if "hangs" in seen.values():
        return "old hangs"
    parts = [rank for ranks in seen.values() for rank in ranks if rank]
    if any("failure" in rank for rank in parts):
        return "old breaks the harness"
    return "same error" if any(rank["error"] not in (None, "Crash") for rank in parts) else "same"


def main():
    options = parse()
    seeds = range(*map(int, options.seeds.split(":"))) if options.only is None else [options.only]
    release = version("lightning" if options.namespace == "lightning.pytorch" else "pytorch-lightning")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name).resolve()
        old_copy, new_copy = locate(options.old, scratch), locate(options.new, scratch)
        cache = cache_for(old_copy, options, release)
        print(f"{options.old} against {options.new}, on {options.namespace} {release}", flush=True)
        old = run_side("old", old_copy, seeds, cache, options, scratch)
        outcomes = {seed: outcome(seen) for seed, (_, seen) in old.items()}
        seeds = [seed for seed in seeds if outcomes[seed] != "old hangs"]
        if options.cross:
            outcomes |= {seed: "no checkpoint" for seed in seeds if not any(old[seed][1].get("resume", ()))}
            seeds = [seed for seed in seeds if outcomes[seed] != "no checkpoint"]
        new = run_side("new", new_copy, seeds, scratch / "new", options, scratch, cache if options.cross else None)
    parts = Counter()
    for seed, (description, seen) in new.items():
        found = list(compare(old[seed][1], seen, options.ignore))
        if found:
            outcomes[seed] = "differ"
            parts.update({part for part, _ in found})
        if found or options.only is not None:
            shown = [line for _, line in found] if options.only is not None else first_of_each(found)
            print(f"\nseed {seed}: {len(found)} differences", *(f"  {line}" for line in shown), sep="\n")
            print(textwrap.indent(description, "    "))
    print("\n" + ", ".join(f"{count} {name}" for name, count in Counter(outcomes.values()).most_common()))
    for name in ("old hangs", "old breaks the harness", "differ"):
        if listed := [str(seed) for seed in outcomes if outcomes[seed] == name]:
            print(f"{name}: {' '.join(listed)}")
    if parts:
        print("seeds by part: " + ", ".join(f"{part} {count}" for part, count in parts.most_common()))
    return int(bool(parts) or "old breaks the harness" in outcomes.values())


def first_of_each(found, limit=5):
    firsts = {}
    for part, line in found:
        firsts.setdefault(part, line[:500])
    return list(firsts.values())[:limit]


if __name__ == "__main__":
    sys.exit(main())
