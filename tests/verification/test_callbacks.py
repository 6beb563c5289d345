"""The Trainer's callbacks that log or swap weights take part, and none of them leaves a trace."""

import csv
import logging
import os
import shutil
import socket
import sqlite3
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from pytest import approx
from subjects import NUMBERS, batch_average, evaluating, mean, numbers, only, rms
from support import L, callback, found

from lightning_logfix import verify


class Swaps(L.Callback):
    """Evaluates with a weight of 3, as a callback with averaged weights would."""

    def on_validation_start(self, trainer, module):
        self.trained = module.weight.detach().clone()
        module.weight.data.fill_(3)

    def on_validation_end(self, trainer, module):
        module.weight.data.copy_(self.trained)


class Scores(L.Callback):
    def __init__(self):
        self.kept = []

    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.kept.append(batch)
        module.log("error", batch.square().mean().sqrt())

    def on_validation_epoch_end(self, trainer, module):
        self.log("mean", torch.cat(self.kept).mean())
        self.kept.clear()


def scaled(self, batch):
    self.log("mean", (self.weight * batch).mean())
    self.log("error", (self.weight * batch).square().mean().sqrt())


@pytest.mark.parametrize("mode", ["fix", "audit"])
def test_swapped_weights_are_those_that_are_measured(lab, mode, capsys):
    module = evaluating(lab, scaled)
    lab.trainer(Swaps(), logfix={"verify": True, "mode": mode}).fit(module, numbers(11), numbers())
    (finding,) = lab.logfix.findings
    assert (finding.logged, finding.correct) == approx((3 * batch_average(rms, NUMBERS, 4), 3 * rms(NUMBERS)))
    assert ["mean", "stable", *[f"{3 * mean(NUMBERS):.5g}"] * 3] in map(str.split, capsys.readouterr().out.splitlines())
    assert module.weight.item() == -2


def test_after_a_fit_without_logfix_the_last_trainers_callbacks_take_part(lab):
    module = evaluating(lab, lambda self, batch: self.log("scaled", (self.weight * batch).square().mean().sqrt()))
    lab.trainer(Swaps(), Scores(), logfix=False).fit(module, numbers(11), numbers())
    result = verify(module, numbers())
    assert result.verdicts == {"scaled": "unstable", "error": "unstable", "mean": "stable"}
    assert [finding.correct for finding in result.findings] == approx([3 * rms(NUMBERS), rms(NUMBERS)])


def test_weights_that_have_moved_on_give_no_correct_value(lab, capsys):
    lab.trainer(logfix={"verify": True}, val_check_interval=2).fit(evaluating(lab, scaled), numbers(8), numbers())
    (finding,) = lab.logfix.findings
    assert (finding.logged, finding.correct) == (approx(2 * batch_average(rms, NUMBERS, 4)), None)
    assert "logged   your batches  one batch" in capsys.readouterr().out


def test_a_callback_that_logs_changes_no_file_and_uploads_nothing(lab):
    class Busy(Scores):
        def on_validation_end(self, trainer, module):
            self.runs = getattr(self, "runs", 0) + 1
            Path("notes.txt").write_text(str(self.runs))
            with open("lines.txt", "a") as file:
                file.write("line\n")
            torch.save(self.runs, "runs.pt")
            trainer.save_checkpoint(f"{self.runs}.ckpt")
            Path("1.ckpt" if self.runs > 1 else "none").unlink(missing_ok=True)
            shutil.rmtree("kept" if self.runs > 1 else "none", ignore_errors=True)
            with socket.create_connection(server.getsockname(), timeout=5):
                uploads.append(self.runs)

    uploads, calls = [], []
    Path("kept").mkdir()
    other = callback(on_validation_end=lambda *_: calls.append("end"), on_fit_end=lambda *_: calls.append("fit"))
    with socket.create_server(("127.0.0.1", 0)) as server:
        trainer = lab.trainer(Busy(), other, logfix={"verify": True})
        trainer.fit(evaluating(lab, lambda *_: None), numbers(11), numbers())
    assert only(lab.logfix).correct == approx(rms(NUMBERS)) and (uploads, calls) == ([1], ["end", "fit"])
    assert (Path("notes.txt").read_text(), Path("lines.txt").read_text(), torch.load("runs.pt")) == ("1", "line\n", 1)
    assert [path.name for path in Path().glob("*.ckpt")] == ["1.ckpt"] and Path("kept").is_dir()


def test_the_modules_hooks_write_no_file_but_read_what_they_wrote_and_a_dataset_keeps_its_cache(lab):
    class Cached(torch.utils.data.TensorDataset):
        def __getitem__(self, index):
            Path("cache").touch()
            return super().__getitem__(index)[0]

    def step(self, batch):
        Path("out").mkdir(exist_ok=True)
        Path("out/batch.txt").write_text(str(batch.mean().item()))
        self.log("mean", float(Path("out/batch.txt").read_text()))

    result = verify(evaluating(lab, step), torch.utils.data.DataLoader(Cached(torch.tensor(NUMBERS)), 4))
    assert result.verdicts == {"mean": "stable"} and [path.name for path in Path().iterdir()] == ["cache"]


def test_a_callback_that_needs_the_users_trainer_is_left_out_and_named(lab, capsys):
    def end(self, trainer, module):
        self.log("kept", float(trainer.checkpoint_callback.save_top_k))

    trainer = lab.trainer(callback(on_validation_epoch_end=end), lab.checkpoint(), logfix={"verify": True})
    trainer.fit(evaluating(lab, scaled), numbers(11), numbers())
    assert list(found(lab)) == [("batch-dependent-value", "error")]
    assert "Custom took no part" in capsys.readouterr().out


def in_a_live_fit(lab):
    def training_step(self, batch, i):
        return self.weight * batch.mean() * (lab.rank + 1)

    def moved(self, function):
        self.moves.append(self.trainer.state.fn)
        return torch.nn.Module._apply(self, function)

    def check(self):
        self.moves.clear()
        self.verdicts, self.moved = verify(self, numbers()).verdicts, list(self.moves)

    hooks = {"training_step": training_step, "on_train_epoch_end": check, "_apply": moved, "moves": []}
    module = evaluating(lab, scaled, **hooks)
    lab.trainer(max_epochs=3).fit(module, numbers(2, [2, 2]))
    return module.verdicts, module.moved, module.weight.item()


def test_called_from_a_ddp_fit_it_moves_no_weight(on_ranks):
    assert on_ranks(in_a_live_fit) == [({"mean": "stable", "error": "unstable"}, [], -9)] * 2


def test_files_that_are_already_open_get_no_line(lab):
    def step(self, batch):
        print("line", file=self.file)
        self.rows.writerow([1])
        logger.warning("line")
        self.log("mean", batch.mean())

    logger, handler = logging.getLogger("a user's"), logging.FileHandler("log.txt")
    logger.addHandler(handler)
    with closing(handler), open("lines.txt", "w") as lines, open("rows.csv", "w") as rows:
        module = evaluating(lab, step, file=lines, rows=csv.writer(rows))
        lab.trainer(logfix={"verify": True}).validate(module, numbers(11), verbose=False)
    logger.removeHandler(handler)
    assert [len(Path(name).read_text().split()) for name in ("lines.txt", "rows.csv", "log.txt")] == [2, 2, 2]


def test_a_hook_may_use_temporary_files_and_another_threads_outlast_the_runs(lab):
    def step(self, batch):
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder) / "batch").write_text(str(batch.mean().item()))
            assert path.exists()
            self.log("mean", float(path.read_text()))
        others.append(pool.submit(tempfile.TemporaryDirectory).result())

    others = []
    with ThreadPoolExecutor(1) as pool:
        assert verify(evaluating(lab, step), numbers(11)).verdicts == {"mean": "stable"}
    assert all(Path(folder.name).is_dir() for folder in others)


def test_a_database_and_a_memory_map_stay_as_they_are(lab):
    class Stores(Scores):
        def on_validation_end(self, trainer, module):
            with closing(sqlite3.connect("opened.db")) as opened, opened:
                opened.execute("insert into runs values (1)")
            self.cursor.execute("insert into runs values (1)")
            self.database.commit()
            self.scores[0] += 1
            self.tail[0] += 1
            np.memmap("opened.bin", "int8", "r+")[0] += 1
            os.close(os.open("made", os.O_CREAT | os.O_WRONLY | os.O_EXCL))

    stores = Stores()
    Path("opened.bin").write_bytes(bytes(1))
    with closing(sqlite3.connect("held.db")) as held, closing(sqlite3.connect("opened.db")) as opened:
        for database in (held, opened):
            database.execute("create table runs (n)")
        stores.database, stores.cursor, stores.scores = (
            held,
            held.cursor(),
            np.memmap("held.bin", "int8", "w+", shape=2),
        )
        stores.tail = stores.scores[1:]
        lab.trainer(stores, logfix={"verify": True}).validate(evaluating(lab, lambda *_: None), numbers(11))
        assert [len(database.execute("select * from runs").fetchall()) for database in (held, opened)] == [1, 1]
    assert only(lab.logfix).correct == approx(rms(NUMBERS))
    assert (list(stores.scores), Path("opened.bin").read_bytes()) == ([1, 1], bytes([1]))


def report(module, name, value):
    module.log(name, value)


@pytest.mark.parametrize("logfix", [False, {}])
@pytest.mark.parametrize("stage", ["validate", "test"])
def test_a_callback_takes_part_however_it_spells_its_call(lab, logfix, stage):
    def batch_end(self, trainer, module, outputs, batch, i):
        report(module, "error", batch.square().mean().sqrt())

    module = evaluating(lab, lambda self, batch: None, test_step=lambda *_: None)
    logging = callback(on_validation_batch_end=batch_end, on_test_batch_end=batch_end)
    lab.trainer(logging, logfix=logfix).fit(module, numbers(11), numbers())
    assert verify(module, numbers(), stage=stage).verdicts == {"error": "unstable"}


@pytest.mark.parametrize("logfix", [False, {}])
def test_a_callback_that_the_run_has_shown_not_to_log_is_not_called(lab, logfix):
    calls, module = [], evaluating(lab, scaled)
    lab.trainer(callback(on_validation_end=lambda *_: calls.append(1)), logfix=logfix).fit(
        module, numbers(11), numbers()
    )
    assert (len(verify(module, numbers()).verdicts), calls) == (2, [1])


@pytest.mark.parametrize("hook", ["on_validation_epoch_start", "on_validation_end"])
def test_a_list_that_a_silent_callback_clears_is_no_finding(lab, hook):
    def end(self):
        self.log("mean", torch.cat(self.kept).mean())

    module = evaluating(lab, lambda self, batch: self.kept.append(batch), on_validation_epoch_end=end, kept=[])
    clears = callback(**{hook: lambda self, trainer, module: module.kept.clear()})
    lab.trainer(clears, logfix={"strict": True}, max_epochs=2).fit(module, numbers(11), numbers())
    assert (lab.logfix.findings, lab.values("mean")) == ([], approx([mean(NUMBERS)] * 2))


def test_files_that_a_helper_a_dict_or_a_global_holds(lab, monkeypatch):
    def step(self, batch, i):
        print("line", file=self.files["val"])
        print("line", file=globals()["GLOBAL_FILE"])
        with self.results.database as database:
            database.execute("insert into runs values (1)")
        self.log("mean", batch.mean())

    with closing(sqlite3.connect("held.db")) as held, open("a.txt", "w") as first, open("b.txt", "w") as second:
        held.execute("create table runs (n)")
        monkeypatch.setitem(globals(), "GLOBAL_FILE", second)
        module = type("Model", (L.LightningModule,), {"validation_step": step, "__module__": __name__})()
        module.files, module.results = {"val": first}, SimpleNamespace(database=held)
        lab.trainer(logfix={"strict": True}).validate(module, numbers(11), verbose=False)
        assert len(held.execute("select * from runs").fetchall()) == 2
    assert [Path(name).read_text().count("line") for name in ("a.txt", "b.txt")] == [2, 2]
