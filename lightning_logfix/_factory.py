"""The `callbacks_factory` entry point. Lightning calls it for every Trainer, so it imports next to nothing."""

import os


def callbacks() -> list[object]:
    """Return a list with the callback that the `LOGFIX` variable asks for, or an empty one."""
    if not os.environ.get("LOGFIX", "").strip():
        return []
    from lightning_logfix import _settings
    from lightning_logfix._callback import LogFixFromEnvironment

    if (words := _settings.from_variable()) is None:
        return []
    return [LogFixFromEnvironment(**_settings.joined(_settings.from_file(), words))]
