"""No CSV row is destroyed: by a kill or an error at any file operation, a full disk, or another program."""

import csv
import errno
import io
import os
import resource
import tracemalloc
from contextlib import contextmanager, redirect_stdout, suppress
from itertools import count
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem
from support import RELEASE
from test_csv_resume import Model, column, expected, new_logger, rows, run, set_aside

from lightning_logfix import LogFixWarning
from lightning_logfix._known_faults.lab import data

pytestmark = pytest.mark.filterwarnings("ignore")


class Folder:
    """A logger's folder on the disk or in a store, with a name that looks like a glob."""

    def __init__(self, lab, kind):
        self.lab, self.root = lab, ("memory://" if kind == "store" else "") + str(lab.folder)
        self.fs, self.path = fsspec.filesystem("memory" if kind == "store" else "file"), f"{lab.folder}/dims=[64,64]/v"

    def logger(self):
        return self.lab.loggers.CSVLogger(self.root, name="dims=[64,64]", version="v")

    def files(self):
        """The bytes by name."""
        if isinstance(self.fs, MemoryFileSystem):
            return {path: file.getvalue() for path, file in self.fs.store.items() if path.startswith(self.path)}
        return {str(path): path.read_bytes() for path in Path(self.path).iterdir()}

    def put_back(self, state):
        for path in self.files():
            self.fs.rm_file(path)
        for path, content in state.items():
            with self.fs.open(path, "wb") as file:
                file.write(content)

    def rows(self, name=None):
        """Of that file, or of all that a user sees."""
        files = self.files().items()
        texts = [text for path, text in files if (path.endswith(f"/{name}") if name else path.endswith(".csv"))]
        found = (row for text in texts for row in csv.DictReader(io.StringIO(text.decode())))
        return [{key: float(cell) for key, cell in row.items() if cell} for row in found]


@pytest.fixture(params=["disk", "store"])
def folder(lab, request):
    return Folder(lab, request.param)


@contextmanager
def at_each_operation(act):
    """Calls `act()` ahead of all that changes a CSV file or those beside it, also between an open and its writes."""

    def watched(function, is_open=False):
        def call(*args, **kwargs):
            mode = kwargs.get("mode", args[2] if len(args) > 2 else "rb") if is_open else "w"
            concerns = "r" not in mode and any(isinstance(path, str) and ".csv" in path for path in args)
            if concerns:
                act()
            result = function(*args, **kwargs)
            if concerns and is_open:
                act()
            return result

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "truncate", "remove"):
            patch.setattr(os, name, watched(getattr(os, name)))
        for system in (LocalFileSystem, MemoryFileSystem):
            patch.setattr(system, "_open", watched(system._open, is_open=True))
            patch.setattr(system, "cp_file", watched(system.cp_file))
        patch.setattr(MemoryFileSystem, "rm_file", watched(MemoryFileSystem.rm_file))
        yield


def evaluate(lab, logger):
    lab.trainer(logger=logger).test(Model(), data(1), verbose=False)


def fit(lab, logger, resume=None, shift=0.5):
    run(lab, 2, lab.checkpoint(save_top_k=0), resume=resume, logger=logger, model=Model(shift=shift))


RUNS = {"resume": lambda *args: fit(*args, resume=3), "test": evaluate, "fresh fit": fit}


def recovered(lab, folder):
    """The epoch values after a resume of the first run, all of whose rows must be in some file."""
    logger = folder.logger()
    logger.log_hyperparams({})  # erases `metrics.csv`
    fit(lab, logger, resume=3, shift=0.25)
    kept = folder.rows()
    assert [row for row in expected(2) if row not in kept] == []
    return [row["t_epoch"] for row in folder.rows("metrics.csv") if "t_epoch" in row]


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_a_kill_at_any_operation(lab, folder, name):
    run(lab, 2, logger=folder.logger())
    states = []
    with at_each_operation(lambda: (state := folder.files()) in states or states.append(state)):
        RUNS[name](lab, folder.logger())
    assert len(states) > 3
    for state in states:
        folder.put_back(state)
        assert recovered(lab, folder) == [1, 11.25]


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("lasts", [False, True])
def test_an_error_at_any_operation(lab, folder, faults, name, lasts):
    run(lab, 2, logger=folder.logger())
    start = folder.files()
    for first in count():
        operations = count()

        def fail(first=first, operations=operations):
            if (number := next(operations)) == first or (lasts and number > first):
                raise OSError(errno.EIO, "Input/output error")

        with at_each_operation(fail), suppress(OSError):  # stock raises too if it cannot save
            RUNS[name](lab, folder.logger())
        if next(operations) <= first:
            break
        assert recovered(lab, folder) == [1, 11.25]
        folder.put_back(start)
    assert first > 3
    faults.clear()


def lengthen(lab, length):
    """One epoch, behind this many rows that the user has logged."""
    logger = new_logger(lab)
    for i in range(length):
        logger.experiment.log_metrics({"early": i / 7}, 0)
    run(lab, 2, logger=logger)
    return Path(logger.log_dir) / "metrics.csv"


@pytest.mark.parametrize("is_erased", [False, True])
def test_no_room_for_a_second_file(lab, monkeypatch, is_erased):
    path, stock_open = lengthen(lab, 5000), LocalFileSystem._open
    before = rows(lab)

    class Cramped(io.FileIO):
        def write(self, content):
            if self.tell() + len(content) > 20_000:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(content)

    def cramped(self, path, mode="rb", **arguments):
        return Cramped(path, mode) if mode == "wb" else stock_open(self, path, mode, **arguments)

    monkeypatch.setattr(LocalFileSystem, "_open", cramped)
    logger = new_logger(lab)
    if is_erased:
        logger.log_hyperparams({})
    fit(lab, logger, resume=3, shift=0)
    assert rows(lab) == before
    content = path.read_bytes()
    with pytest.warns(LogFixWarning, match="unchanged, to .*abandoned-2.csv.*No space left"):
        evaluate(lab, new_logger(lab))  # its new column needs a second file
    assert column(lab, "score") == [7]
    assert (path.parent / set_aside(lab)[-1]).read_bytes() == content
    assert not list(path.parent.glob("*.draft"))
    monkeypatch.setattr(LocalFileSystem, "_open", stock_open)
    fit(lab, new_logger(lab), resume=3, shift=0)
    assert rows(lab) == before


def evaluate_with_no_room(lab):
    """No file of this process can take a byte."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        with pytest.raises(OSError, match="File too large"), redirect_stdout(io.StringIO()):
            evaluate(lab, new_logger(lab))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(("logfix", "tests_again"), [(True, False), (True, True), (False, True)])
def test_no_room_at_all(lab, faults, logfix, tests_again):
    run(lab, 2, logfix=logfix)
    evaluate_with_no_room(lab)
    faults.clear()
    if tests_again:
        evaluate(lab, new_logger(lab))
    run(lab, 3, resume=6)
    assert rows(lab) == expected(3)


@pytest.mark.skipif(RELEASE < (2, 1), reason="its logger holds all rows in memory")
def test_a_long_file_is_streamed(lab):
    path = lengthen(lab, 1)
    header, early, *rest = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join([header, *[early.replace(b"0.0", b"1" * 200)] * 60_000, *rest]))
    (path.parent / ".metrics.csv.spare").unlink()
    tracemalloc.start()
    try:
        fit(lab, new_logger(lab), resume=3, shift=0)
        evaluate(lab, new_logger(lab))
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 2
    finally:
        tracemalloc.stop()
    assert rows(lab)[60_000:-1] == expected(2)


def test_a_store_that_starts_a_file_over_when_asked_to_append(lab, monkeypatch):
    folder, stock_open = Folder(lab, "store"), MemoryFileSystem._open
    monkeypatch.setattr(
        MemoryFileSystem,
        "_open",
        lambda fs, path, mode="rb", **rest: stock_open(fs, path, mode.replace("a", "w"), **rest),
    )
    run(lab, 2, logger=folder.logger())
    run(lab, 3, resume=3, logger=folder.logger())
    assert folder.rows("metrics.csv") == expected(3)


def save_again(lab, change):
    path = Path(new_logger(lab).log_dir) / "metrics.csv"
    content = change(path.read_bytes().decode())
    path.write_bytes(content)
    return content


UNREADABLE = {
    "semicolons": lambda text: text.replace(",", ";").replace(".", ",").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "a cell too many": lambda text: text.replace("101.0", "101,0").encode(),
}


@pytest.mark.parametrize("logfix", [True, False])
@pytest.mark.parametrize("form", UNREADABLE)
def test_a_file_that_cannot_be_read_is_set_aside_whole(lab, form, logfix):
    run(lab, 2, logfix=logfix)
    content = save_again(lab, UNREADABLE[form])
    with pytest.warns(LogFixWarning, match="unchanged, to .*abandoned-1.csv: it is not as CSVLogger writes it"):
        run(lab, 3, resume=6)
    assert (Path(new_logger(lab).log_dir) / "metrics.abandoned-1.csv").read_bytes() == content
    assert rows(lab) == expected(3)[0 if logfix else 10 :]  # from the spare


READABLE = {
    "byte order mark": lambda text: text.encode("utf-8-sig"),
    "line ends": lambda text: text.replace("\r\n", "\n\n").encode(),
    "order of columns": lambda text: "".join(",".join(x.split(",")[::-1]) + "\n" for x in text.splitlines()).encode(),
}


@pytest.mark.parametrize("logfix", [True, False])
@pytest.mark.parametrize("form", READABLE)
def test_the_same_rows_in_another_form(lab, form, logfix):
    run(lab, 2, logfix=logfix)
    save_again(lab, READABLE[form])
    run(lab, 3, resume=6)
    assert (rows(lab), set_aside(lab)) == (expected(3), [])


def test_numbers_that_a_spreadsheet_has_spelled_anew(lab):
    run(lab, 2)
    save_again(lab, lambda text: text.replace(".0", "").encode())
    run(lab, 3, resume=3)
    assert rows(lab) == expected(3)


@pytest.mark.parametrize("is_erased", [False, True])
def test_a_spare_that_is_a_link_as_release_0_2_0_left_it(lab, is_erased):
    run(lab, 2)
    path = Path(new_logger(lab).log_dir) / "metrics.csv"
    spare = path.with_name(".metrics.csv.spare")
    spare.unlink()
    os.link(path, spare)
    if is_erased:
        path.unlink()
    run(lab, 3, resume=3)
    assert rows(lab) == expected(3)
    assert (spare.read_bytes(), spare.samefile(path)) == (path.read_bytes(), False)


def test_a_folder_whose_name_looks_like_a_glob(lab, folder):
    run(lab, 2, logger=folder.logger())
    run(lab, 3, resume=3, logger=folder.logger())
    assert (folder.rows("metrics.csv"), folder.rows("metrics.abandoned-1.csv")) == (expected(3), expected(2)[5:])
