"""Python imports this at start-up in every process of `./run test`, `quick` and `nox`, which put it on the path.

Collecting garbage takes a third of the time to import torch and Lightning, and finds next to none.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)  # spares the collections of the whole heap at exit
