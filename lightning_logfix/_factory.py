"""The `callbacks_factory` entry point. Lightning calls it for every Trainer, so it imports next to nothing."""

import os


def callbacks() -> list[object]:
    mode = os.environ.get("LOGFIX", "").strip().lower()
    if not mode:
        return []
    if mode not in ("fix", "audit"):
        raise ValueError(f"LOGFIX={os.environ['LOGFIX']!r}: set the variable to 'fix' or 'audit', or unset it.")
    from lightning_logfix._callback import LogFixFromEnvironment

    return [LogFixFromEnvironment(mode="fix" if mode == "fix" else "audit")]
