"""Imports the slow modules once, in the fork server that starts each case's processes."""

import gc
from contextlib import suppress
from importlib import import_module

gc.disable()  # collecting takes a third of the imports' time
for _name in ("lightning_logfix._callback", "lightning_logfix._known_faults.runner", "torch.utils.tensorboard"):
    with suppress(ImportError):
        import_module(_name)
gc.freeze()  # or each fork's first collection copies the whole heap
gc.enable()
