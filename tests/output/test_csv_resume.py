"""A CSV file is whole after a resume: it equals the file of the run that was never cut."""

import copy
import io
import os
import pickle
import shutil
import warnings
from functools import partial
from pathlib import Path

import fsspec
import pandas
import pytest
import torch
from support import RELEASE, L, callback, csv_rows

from lightning_logfix import LogFixWarning, _factory
from lightning_logfix._known_faults.lab import data


class Model(L.LightningModule):
    """Epoch `e` has the step values 10 e + (0, 1, 2), their mean 10 e + 1, and the validation value 100 + e."""

    def __init__(self, name="t", shift=0):
        super().__init__()
        self.name, self.shift, self.layer = name, shift, torch.nn.Linear(1, 1)

    def training_step(self, batch, i):
        self.log(self.name, 10.0 * self.current_epoch + i + self.shift, on_step=True, on_epoch=True)
        return self.layer.weight.sum() + self.layer.bias.sum()

    def validation_step(self, batch, i):
        self.log("v", 100.0 + self.current_epoch + self.shift)

    def test_step(self, batch, i):
        self.log("score", 7.0)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def new_logger(lab, **arguments):
    return lab.loggers.CSVLogger(lab.folder, name="csv", version=0, **arguments)


def run(lab, epochs, *callbacks, resume=None, model=None, logger=None, **arguments):
    """Each epoch's checkpoint is `<its last step + 1>.ckpt`, unless `callbacks` has another."""
    logger = logger or new_logger(lab)
    saves = any(isinstance(found, lab.callbacks.Checkpoint) for found in callbacks)
    callbacks += () if saves else (lab.checkpoint(save_last=True),)
    trainer = lab.trainer(*callbacks, logger=logger, max_epochs=epochs, **arguments)
    path = str(lab.folder / f"{resume}.ckpt") if isinstance(resume, int) else resume
    trainer.fit(model or Model(), data(3), data(1), ckpt_path=path)
    return trainer


def table(lab, name="metrics.csv"):
    return pandas.read_csv(lab.folder / "csv" / "version_0" / name)


def column(lab, key="t_epoch", name="metrics.csv"):
    return table(lab, name)[key].dropna().tolist()


def rows(lab):
    return csv_rows(new_logger(lab))


def set_aside(lab):
    return sorted(path.name for path in (lab.folder / "csv" / "version_0").glob("metrics.abandoned-*"))


def expected(epochs):
    found = []
    for e in range(epochs):
        found += [{"epoch": e, "step": 3 * e + i, "t_step": 10 * e + i} for i in range(3)]
        found += [{"epoch": e, "step": 3 * e + 2, **value} for value in ({"v": 100 + e}, {"t_epoch": 10 * e + 1})]
    return found


@pytest.mark.parametrize("resume", [9, "last"])
def test_a_new_logger_goes_on_with_the_file_and_does_not_warn(lab, resume):
    run(lab, 3)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*will be deleted")
        run(lab, 5, resume=resume)
    assert rows(lab) == expected(5)
    assert table(lab)["epoch"].unique().tolist() == [0, 1, 2, 3, 4]
    assert set_aside(lab) == []


@pytest.mark.parametrize("saves", [{"every_n_train_steps": 1}, {"save_on_train_epoch_end": False}, {}])
@pytest.mark.parametrize("interval", [1, 2])
def test_each_checkpoint_resumes_to_the_uncut_file(lab, saves, interval):
    run(lab, 2, lab.checkpoint(**saves), log_every_n_steps=interval)
    uncut, steps = rows(lab), sorted(int(path.stem) for path in lab.folder.glob("*.ckpt"))
    assert steps and (interval > 1 or uncut == expected(2))
    # Before 2.5, Lightning adds a validation when it resumes after an epoch's first batch.
    for step in (step for step in steps if RELEASE >= (2, 5) or step % 3 != 1):
        run(lab, 2, lab.checkpoint(save_top_k=0), resume=step, log_every_n_steps=interval)
        assert rows(lab) == uncut, step


def test_rewinds_set_rows_aside_and_can_be_taken_back(lab):
    run(lab, 3)
    shutil.copy(lab.folder / "9.ckpt", lab.folder / "99.ckpt")
    with pytest.warns(LogFixWarning, match="moved 10 rows of .* to .*abandoned-1.csv: this fit resumes"):
        run(lab, 3, resume=3, model=Model(shift=0.5))
    run(lab, 2, resume=3, model=Model(shift=0.25))
    assert column(lab) == [1, 11.25]
    assert [column(lab, name=name) for name in set_aside(lab)] == [[11, 21], [11.5, 21.5]]
    run(lab, 4, resume=99)
    assert rows(lab) == expected(4)
    assert column(lab, name=set_aside(lab)[2]) == [11.25]


def test_a_repeated_validation_with_another_result_replaces_the_old_one(lab):
    run(lab, 1, lab.checkpoint(every_n_train_steps=3))
    run(lab, 2, resume=3, model=Model(shift=0.5))
    assert column(lab, "v") == [100.5 if RELEASE < (2, 5) else 100, 101.5]  # later releases do not repeat it
    assert len(column(lab)) == 2


def test_new_columns_join_the_old_ones(lab):
    run(lab, 1)
    run(lab, 2, resume=3, model=Model("a"))
    assert (column(lab), column(lab, "a_epoch"), column(lab, "v")) == ([1], [11], [100, 101])


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_each_file_with_rows_has_the_permissions_of_the_first(lab, mode):
    path = Path(run(lab, 2).logger.log_dir) / "metrics.csv"
    path.chmod(mode)
    run(lab, 2, resume=3, model=Model("a"))
    names = ["metrics.csv", "metrics.abandoned-1.csv", ".metrics.csv.spare"]
    assert [path.with_name(name).stat().st_mode & 0o777 for name in names] == [mode] * 3


def test_the_same_trainer_and_logger_rewind(lab):
    trainer = run(lab, 3)
    trainer.fit(Model(), data(3), data(1), ckpt_path=lab.folder / "3.ckpt")
    assert rows(lab) == expected(3)
    assert column(lab, name="metrics.abandoned-1.csv") == [11, 21]


def test_a_checkpoint_saved_after_the_fit(lab):
    run(lab, 2).save_checkpoint(lab.folder / "0.ckpt")
    run(lab, 3, resume=0)
    assert rows(lab) == expected(3)


@pytest.mark.parametrize("saves", [True, False])
def test_a_logger_that_was_used_before_logfix_existed(lab, saves):
    run(lab, 2)
    logger = new_logger(lab)
    logger.log_hyperparams({"lr": 0.1})
    logger.log_metrics({"parameters": 2}, step=0)
    if saves:
        if RELEASE == (2, 1):
            pytest.skip("stock writes over the old file, and raises")
        logger.save()
    run(lab, 3, resume=3, logger=logger)
    assert [row for row in rows(lab) if "epoch" in row] == expected(3)
    assert column(lab, "parameters") == [2]


@pytest.mark.parametrize("saves", [{"every_n_train_steps": 5}, {"every_n_epochs": 1}])
def test_a_checkpoint_without_a_mark(lab, saves):
    run(lab, 3, lab.checkpoint(**saves), logfix=False)
    run(lab, 4, resume=5 if "every_n_train_steps" in saves else 6)
    assert column(lab, "t_step") == [10 * e + i for e in range(4) for i in range(3)]
    assert column(lab, "v") == [100, 101, 102, 103]
    assert column(lab, name="metrics.abandoned-1.csv")[-1] == 21


def test_the_step_column_may_be_anything(lab):
    class Tokens(Model):
        def training_step(self, batch, i):
            self.log("step", 1000.0 * (3 * self.current_epoch + i + 1), reduce_fx="max", on_epoch=False)
            return super().training_step(batch, i)

    run(lab, 2, lab.checkpoint(every_n_train_steps=5, filename="5"), model=Tokens())
    uncut = rows(lab)
    run(lab, 2, resume=5, model=Tokens())
    assert rows(lab) == uncut


def test_an_evaluation_adds_to_the_file(lab):
    run(lab, 2)
    lab.trainer(logger=new_logger(lab)).test(Model(), data(1), verbose=False)
    assert rows(lab)[:-1] == expected(2)
    assert rows(lab)[-1]["score"] == 7


@pytest.mark.parametrize("resume", [None, 3])
def test_an_evaluation_ahead_of_the_fit(lab, resume):
    run(lab, 2)
    logger = new_logger(lab)
    lab.trainer(logger=logger).test(Model(), data(1), verbose=False)
    run(lab, 3, resume=resume, logger=logger)
    assert [row for row in rows(lab) if "score" not in row] == expected(3)
    assert column(lab, "score") == [7]


def test_a_fresh_fit_sets_the_earlier_rows_aside(lab):
    run(lab, 3, model=Model(shift=0.5))
    with pytest.warns(LogFixWarning, match="to .*metrics.abandoned-1.csv: a fit without a checkpoint"):
        run(lab, 1, lab.checkpoint(filename="0"))
    assert rows(lab) == expected(1)
    assert column(lab, name="metrics.abandoned-1.csv") == [1.5, 11.5, 21.5]
    assert [change.key for change in lab.logfix.changes] == ["metrics.csv"]
    run(lab, 2, resume=0)
    assert rows(lab) == expected(2)


@pytest.mark.parametrize(("first", "second"), [(True, True), (False, True), (True, False)])
def test_the_rows_of_a_run_that_started_over_do_not_pass_for_the_checkpoints(lab, first, second):
    class Other(Model):
        """Only its first row differs."""

        def training_step(self, batch, i):
            self.shift = 3 * (self.global_step == 0)
            return super().training_step(batch, i)

    if RELEASE == (2, 1) and not second:
        pytest.skip("stock adds to the old file, under a wrong header")
    run(lab, 2, logfix=first)
    run(lab, 3, lab.checkpoint(filename="other-{step}"), model=Other(), logfix=second)
    run(lab, 3, resume=6)
    assert column(lab, "t_step") == [10 * e + i for e in range(3) for i in range(3)]
    assert column(lab, name=set_aside(lab)[-1]) == [2, 11, 21]


def test_a_checkpoint_from_another_folder(lab):
    run(lab, 2, logger=lab.loggers.CSVLogger(lab.folder, name="elsewhere"))
    run(lab, 3, lab.checkpoint(filename="other-{step}"), model=Model(shift=0.5))
    with pytest.warns(LogFixWarning, match="do not lead to the checkpoint"):
        run(lab, 3, resume=6)
    assert (column(lab), column(lab, name="metrics.abandoned-1.csv")) == ([21], [1.5, 11.5, 21.5])


def test_the_warning_for_the_rows_of_another_run(lab):
    run(lab, 1)
    run(lab, 2, lab.checkpoint(filename="other-{step}"), model=Model(shift=0.5))
    with pytest.warns(LogFixWarning, match="moved 10 rows .*: those rows do not lead to the checkpoint"):
        run(lab, 2, resume=3)
    assert (column(lab), column(lab, name="metrics.abandoned-2.csv")) == ([1, 11], [1.5, 11.5])


def test_the_hidden_files_are_gone(lab):
    run(lab, 3)
    for path in (lab.folder / "csv").rglob(".*"):
        path.unlink()
    run(lab, 3, resume=3)
    assert rows(lab) == expected(3)


@pytest.mark.parametrize("source", ["code", "variable"])
def test_a_stock_run_whose_logger_is_used_between_the_trainer_and_the_fit(lab, monkeypatch, source):
    run(lab, 2, logfix=False)
    monkeypatch.setenv("LOGFIX", "fix" if source == "variable" else "")
    logger = new_logger(lab)
    trainer = lab.trainer(logger=[logger], max_epochs=3, logfix=source == "code")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*will be deleted")
        trainer.logger.log_hyperparams({"lr": 0.1})
    logger.log_metrics({"parameters": 2}, step=0)
    logger.save()
    assert column(lab) == [1, 11]
    trainer.fit(Model(), data(3), data(1), ckpt_path=lab.folder / "3.ckpt")
    assert (column(lab), column(lab, "parameters")) == ([1, 11, 21], [2])
    assert "lr: 0.1" in (Path(logger.log_dir) / "hparams.yaml").read_text()


def test_a_trainer_that_never_runs_changes_no_file(lab):
    def files():
        return {path: path.read_bytes() for path in (lab.folder / "csv").rglob("*.*")}

    run(lab, 2, logfix=False)
    before = files()
    lab.trainer(logger=new_logger(lab))
    lab.trainer(logger=lab.loggers.CSVLogger(lab.folder, name="csv", version=1))
    assert files() == before
    assert os.listdir(lab.folder / "csv") == ["version_0"]


def test_a_writer_with_a_save_of_its_own_gets_each_row(lab):
    logger, seen = new_logger(lab), []

    class Writer(type(logger.experiment)):
        def save(self):
            seen.extend(row["t_epoch"] for row in self.metrics if "t_epoch" in row)
            super().save()

    logger._experiment = Writer(logger.log_dir)
    run(lab, 2, logger=logger)
    assert rows(lab) == expected(2)
    assert seen == [1, 11] or RELEASE < (2, 1)


def test_the_logger_goes_on_by_itself_after_the_run(lab):
    run(lab, 1)
    logger = run(lab, 2, resume=3).logger
    logger.log_metrics({"final": 5}, step=6)
    logger.save()
    assert rows(lab) == [*expected(2), {"final": 5, "step": 6}]


@pytest.mark.parametrize("logfix", [True, False])
def test_an_evaluation_into_the_folder_of_a_live_fit(lab, logfix):
    if RELEASE == (2, 1) and not logfix:
        pytest.skip("stock writes over the old file, and raises")

    def evaluate(self, trainer, *_):
        if trainer.global_step == 4:
            lab.trainer(logger=new_logger(lab), logfix=logfix).test(Model(), data(1), verbose=False)

    for resume, callbacks in ((None, [callback(on_train_batch_start=evaluate)]), (6, [])):
        run(lab, 3, *callbacks, resume=resume)
        assert [row for row in rows(lab) if "score" not in row] == expected(3)
        assert column(lab, "score", "metrics.csv" if logfix else "metrics.abandoned-1.csv") == [7]


@pytest.mark.skipif(RELEASE == (2, 1), reason="stock adds to the old file, under a wrong header")
def test_audit_mode_leaves_the_folder_to_stock(lab):
    run(lab, 1, logfix={"mode": "audit"})
    run(lab, 2, resume=3, logfix={"mode": "audit"})
    assert column(lab) == [11]
    assert not list((lab.folder / "csv").rglob(".*"))


@pytest.mark.skipif(RELEASE == (2, 1), reason="stock adds to the old file, under a wrong header")
@pytest.mark.parametrize("after_the_fit", [False, True])
def test_the_rows_of_an_audit_between_two_fits_stay(lab, after_the_fit):
    run(lab, 1)
    audited = run(lab, 3, resume=3, logfix={"mode": "audit"})
    if after_the_fit:
        audited.save_checkpoint(lab.folder / "9.ckpt")
    run(lab, 4, resume=9)
    assert rows(lab) == expected(4)[5:]
    assert [column(lab, name=name) for name in set_aside(lab)] == [[1]]  # stock erased it in the audit


def test_the_variable_turns_it_on(lab, monkeypatch):

    monkeypatch.setenv("LOGFIX", "fix")
    run(lab, 1, *_factory.callbacks(), logfix=False)
    run(lab, 2, *_factory.callbacks(), resume=3, logfix=False)
    assert rows(lab) == expected(2)


def test_a_subclass_with_a_prefix_on_another_file_system(lab):
    folder = f"memory://{lab.folder.name}"
    make = partial(type("Own", (lab.loggers.CSVLogger,), {}), folder, name="csv", version=0, prefix="p")
    run(lab, 2, logger=make())
    logger = make()
    logger.log_hyperparams({"lr": 0.1})
    run(lab, 3, resume=3, logger=logger)
    for name, values in {"metrics": [1, 11, 21], "metrics.abandoned-1": [11]}.items():
        with fsspec.open(f"{folder}/csv/version_0/{name}.csv") as file:
            assert pandas.read_csv(io.BytesIO(file.read()))["p-t_epoch"].dropna().tolist() == values
    fsspec.filesystem("memory").rm(folder, recursive=True)


@pytest.mark.parametrize("in_the_run", [False, True])
def test_a_deep_copy_of_the_logger_shares_the_file(lab, in_the_run):
    logger, copies = new_logger(lab), []
    trainer = run(lab, 1, callback(on_train_end=lambda *_: copies.append(copy.deepcopy(logger))), logger=logger)
    twin = copies[0] if in_the_run else copy.deepcopy(logger)
    trainer.test(Model(), data(1), verbose=False)  # adds a column that the copy has not seen
    for step, writer in enumerate([twin, logger, twin], 7):
        writer.log_metrics({"v": step / 2}, step=step)
        writer.save()
    assert (rows(lab)[:5], column(lab, "score")) == (expected(1), [7])
    assert rows(lab)[6:] == [{"v": step / 2, "step": step} for step in (7, 8, 9)]


def test_a_pickled_logger_loads_without_logfix(lab):
    logger, pickles = new_logger(lab), []
    run(lab, 1, callback(on_train_end=lambda *_: pickles.append(pickle.dumps(logger))), logger=logger)
    assert b"lightning_logfix" not in pickles[0]
    writer = pickle.loads(pickles[0]).experiment
    assert writer.save.__self__ is writer


def test_half_a_line_is_set_aside(lab):
    run(lab, 1)
    with open(Path(new_logger(lab).log_dir) / "metrics.csv", "a") as file:
        file.write("1,3,")
    with pytest.warns(LogFixWarning, match="may be cut short"):
        run(lab, 2, resume=3)
    assert rows(lab) == expected(2)
    assert (Path(new_logger(lab).log_dir) / "metrics.abandoned-1.csv").read_text().endswith("\n1,3,")
