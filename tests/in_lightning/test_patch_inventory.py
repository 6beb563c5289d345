"""Each patch is in the inventory, and is undone when the inventory says."""

import re
from contextlib import suppress

import pytest
from support import ROOT, fit, logs
from torchmetrics import MeanMetric

from lightning_logfix._patch_tools.apply import active
from lightning_logfix._patch_tools.inventory import Patch

SOURCES = [path for path in (ROOT / "lightning_logfix").rglob("*.py") if "_patch_tools" not in path.parts]


def test_each_entry_is_used():
    used = {name for path in SOURCES for name in re.findall(r"\bPatch\.([A-Z_]+)", path.read_text())}
    assert used == {patch.name for patch in Patch}


@pytest.mark.parametrize("mode", ["fix", "audit"])
@pytest.mark.parametrize("fails", [False, True])
def test_a_run_leaves_none_in_place(lab, mode, fails):
    def end(self):
        during.update(+active)
        self.log("mean", self.mean(1.0))
        if fails and self.current_epoch:
            raise ZeroDivisionError

    before, during = +active, {}
    with suppress(ZeroDivisionError):
        module = {"mean": MeanMetric(), "on_train_epoch_end": end}
        fit(lab, logs(), 2, validation=2, module=module, max_epochs=2, logfix={"mode": mode, "verify": True})
    assert Patch.LOG in during and +active == before
