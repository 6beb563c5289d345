"""The bars, read from what they print."""

import re
from importlib import import_module

import pytest
from support import NAMESPACE, RELEASE, fit, logs

from lightning_logfix._regression.one_process import HostReads

bars = import_module("lightning_logfix" + ("" if NAMESPACE == "lightning.pytorch" else ".pytorch_lightning"))
WIDE = {"console_kwargs": {"width": 200}}


def three_epochs(lab, bar):
    module = {
        "validation_step": lambda self, *_: self.log(
            "v", 777 if self.trainer.sanity_checking else 20 + self.current_epoch, prog_bar=True
        ),
        "on_train_epoch_end": lambda self: self.log("e", 30 + self.current_epoch, prog_bar=True),
    }

    def step(self, batch, i):
        self.log("t", batch.mean() + self.current_epoch, prog_bar=True, on_step=False, on_epoch=True)

    fit(lab, step, [9, 11], bar, validation=1, module=module, max_epochs=3, num_sanity_val_steps=1)


def last_lines(screen):
    """The values on the last line drawn for each epoch."""
    lines = {}
    for line in re.split(r"[\r\n]", screen):
        if epoch := re.match(r"Epoch (\d)", line):
            lines[int(epoch[1])] = {name: float(v) for name, v in re.findall(r"\b([tve])(?:=|: )([\d.]+)", line)}
    return lines


@pytest.mark.parametrize("kind", ["tqdm", "rich", "stock tqdm", "stock rich"])
def test_each_kept_line_equals_the_logger(lab, capsys, kind):
    if kind == "stock tqdm" and RELEASE < (2, 4):
        pytest.skip("TQDMProgressBar has no `leave` yet")
    make = {
        "tqdm": lambda: bars.LogFixProgressBar(leave=True),
        "rich": lambda: bars.LogFixRichProgressBar(leave=True, **WIDE),
        "stock tqdm": lambda: lab.callbacks.TQDMProgressBar(leave=True),
        "stock rich": lambda: lab.callbacks.RichProgressBar(leave=True, **WIDE),
    }
    three_epochs(lab, make[kind]())
    screen = capsys.readouterr().out
    assert last_lines(screen) == {n: {"t": 10 + n, "v": 20 + n, "e": 30 + n} for n in range(3)}
    assert (lab.values("t"), lab.values("e")) == ([10, 11, 12], [30, 31, 32])
    assert not re.search(r"v(=|: )777", screen)


def test_a_users_own_bar_keeps_working(lab, capsys):
    class Own(lab.callbacks.TQDMProgressBar):
        def get_metrics(self, *args):
            return {name: value for name, value in super().get_metrics(*args).items() if name != "v"}

    three_epochs(lab, Own())
    assert last_lines(capsys.readouterr().out)[2] == {"t": 12, "e": 32}


@pytest.mark.parametrize("name", ["LogFixProgressBar", "LogFixRichProgressBar"])
@pytest.mark.parametrize(("interval", "expected"), [(3600, 0), (0, 20)])
def test_device_is_read_only_for_a_draw(lab, name, interval, expected):
    reads, marks = HostReads(), []

    def step(self, batch, i):
        marks.append(reads.count)
        self.log_dict({f"k{n}": batch.mean() for n in range(20)}, prog_bar=True)

    with reads:
        fit(lab, step, 22, getattr(bars, name)(min_interval=interval), logger=False)
    assert marks[21] - marks[1] == expected


def test_bar_works_without_logfix(lab, capsys):
    fit(lab, logs(prog_bar=True), [4, 5], bars.LogFixProgressBar(), logfix=False)
    assert last_lines(capsys.readouterr().out) == {0: {"t": 5}}
