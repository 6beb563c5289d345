"""LogFix imports both of Lightning's namespaces. Their messages still obey the level that the user has set."""

import json
import subprocess
import sys

import pytest
from support import NAMESPACE

pytestmark = pytest.mark.slow

# Each case gets a fork, so that torch is imported only once.
PROGRAM = """
import io, json, logging, os, sys
from importlib import import_module

import torch._dynamo, torchmetrics


def count_messages(namespace, order):
    sys.stderr = io.StringIO()
    for name in (namespace, "lightning_logfix._callback")[::order]:
        import_module(name)
    from lightning_logfix import LogFix

    counts = []
    for level in (logging.WARNING, logging.INFO):
        logging.getLogger(namespace).setLevel(level)
        import_module(namespace).Trainer(accelerator="cpu", logger=False, callbacks=[LogFix()])
        counts.append(sys.stderr.getvalue().count("GPU available"))
    return counts


for namespace in sys.argv[1:]:
    for order in (1, -1):
        if not os.fork():
            try:
                print(json.dumps([namespace, order, count_messages(namespace, order)]), flush=True)
            except BaseException as error:
                print(json.dumps([namespace, order, repr(error)]), flush=True)
            os._exit(0)
        os.wait()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_the_level_holds_in_both_namespaces_and_import_orders():
    names = sorted({NAMESPACE, "pytorch_lightning"})
    done = subprocess.run([sys.executable, "-c", PROGRAM, *names], capture_output=True, text=True, check=True)
    results = list(map(json.loads, done.stdout.splitlines()))
    assert results == [[name, order, [0, 1]] for name in names for order in (1, -1)]
