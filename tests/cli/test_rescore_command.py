"""`lightning-logfix rescore`."""

import json
import os

import pytest
import torch
from command import files, logfix, python, script

pytestmark = pytest.mark.slow
# Epoch 0 has the errors 7, 7, 7, 7, 0, 0, 0, 0, and epoch 1 has eight 4s. The dataloader drops two more of 0, or of 4.
METHODS = """
def on_train_epoch_start(self):
    self.weight.data.fill_(self.current_epoch)

def test_step(self, batch, batch_idx):
    self.log("test_sum", (batch + self.weight).sum(), reduce_fx="sum")

def val_dataloader(self):
    return DataLoader(data.dataset, 4, drop_last=True)

def test_dataloader(self):
    return data
"""
STEP = 'self.log("rmse", self.errors(4 + 0 * batch if self.weight else 7.0 * (batch <= 4), 0 * batch))'
MAIN = """
model, best = Model(), L.callbacks.ModelCheckpoint("checkpoints", "{epoch}", monitor="rmse", save_top_k=-1)
model.errors = torchmetrics.MeanSquaredError(squared=False)
L.Trainer(max_epochs=2, callbacks=[best], limit_val_batches=2).fit(model, data)
open("result", "w").write("trained")
"""
FIRST, SECOND = (os.path.join("checkpoints", f"epoch={epoch}.ckpt") for epoch in (0, 1))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    (folder / "train.py").write_text(script(STEP, MAIN, "import torchmetrics", METHODS))
    assert python(folder, "train.py").returncode == 0
    (folder / "checkpoints" / "cut.ckpt").write_bytes((folder / FIRST).read_bytes()[:200])
    return folder


def test_stored_score_stands_beside_the_true_one_and_another_file_is_best(trained):
    before = files(trained)
    done = logfix(trained, "rescore", "checkpoints", "train.py")
    rows = {line.split()[0]: line.split()[1:] for line in done.stdout.splitlines() if line}
    assert (done.returncode, files(trained)) == (0, before)
    assert list(map(float, rows[FIRST])) == pytest.approx([3.5, (4 * 49 / 10) ** 0.5], rel=1e-4)
    assert list(map(float, rows[SECOND])) == [4, 4]
    assert f"{SECOND} is now the best, and not {FIRST}" in done.stdout
    assert "sets no seed" in done.stdout
    assert "cut.ckpt was skipped, as it cannot be loaded" in done.stdout and f"[2/3] {FIRST}" in done.stderr


def test_json_of_the_test_stage(trained):
    done = logfix(trained, "rescore", "--stage", "test", "--json", "checkpoints", "train.py")
    assert json.loads(done.stdout) == [
        {"checkpoint": FIRST, "scores": {"test_sum": 55}},
        {"checkpoint": SECOND, "scores": {"test_sum": 65}},
    ]


class RunsCode:
    def __reduce__(self):
        return print, ("has run" + " code",)


def test_checkpoint_runs_no_code_where_lightning_would_not(trained, tmp_path):
    torch.save({**torch.load(trained / FIRST), "extra": RunsCode()}, tmp_path / "other.ckpt")
    call = "L.Trainer(logger=False).validate(Model(), data, ckpt_path='other.ckpt')"
    (tmp_path / "stock.py").write_text(script(main=call))
    in_stock = "has run code" in python(tmp_path, "stock.py").stdout
    done = logfix(trained, "rescore", str(tmp_path), "train.py")
    assert ("has run code" in done.stdout + done.stderr, done.returncode) == (in_stock, 0 if in_stock else 2)
