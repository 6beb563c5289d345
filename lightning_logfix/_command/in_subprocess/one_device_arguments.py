"""Changes the script's Trainer arguments to those for one device of this machine."""

from typing import Any

import torch


def for_this_machine(given: dict[str, Any], on_cpu: bool) -> tuple[dict[str, Any], list[str]]:
    """Return a Trainer's arguments for one device that is here, and a note if it has asked for more."""
    asked = {
        name: given[name] for name in ("accelerator", "devices", "num_nodes", "strategy", "precision") if name in given
    }
    wants_cpu = given.get("accelerator") == "cpu"
    accelerator = "cuda" if torch.cuda.is_available() and not (wants_cpu or on_cpu) else "cpu"
    ours = {"accelerator": accelerator, "devices": 1, "num_nodes": 1, "strategy": "auto"}
    if accelerator == "cpu" and not wants_cpu and "16" in str(given.get("precision")):
        ours["precision"] = "32-true"  # most CPUs are slow in half precision, or cannot do it
    same = {"accelerator": ("auto", "gpu" * (accelerator == "cuda")), "devices": ("auto", "1", [0])}
    differing = [
        f"{name}={value if isinstance(value, str | int | list) else type(value).__name__}"
        for name, value in asked.items()
        if value not in (None, ours.get(name, value), *same.get(name, ()))
    ]
    where = "the CPU" if accelerator == "cpu" else "one GPU"
    note = f"The script asks for {', '.join(differing)}. It was checked on {where}, in one process."
    dropped = {"plugins": None, "sync_batchnorm": False, "profiler": None, "fast_dev_run": False, "max_time": None}
    return {**given, **ours, **dropped}, [note] if differing else []


def is_distributed(given: dict[str, Any]) -> bool:
    """Tell whether a Trainer with these arguments may have a process group: it does not ask for just one device."""
    is_one_device = str(given.get("devices") or "auto") in ("auto", "1", "[0]") and given.get("num_nodes", 1) == 1
    return not (is_one_device and given.get("strategy") in (None, "auto"))
