"""The bars, read from what they print."""

import re
from importlib import import_module

import pytest
import tqdm
from support import NAMESPACE, RELEASE, callback, fit, logs

from lightning_logfix._known_faults.cases.one_process import HostReads
from lightning_logfix._known_faults.lab import data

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


class Resumed:
    """Runs 40 batches an epoch, each of which takes 0.2 s on the bars' clock."""

    def __init__(self, lab, monkeypatch, capsys, kind):
        self.lab, self.capsys, self.kind, self.now = lab, capsys, kind, 1000.0
        monkeypatch.setattr(tqdm.std, "time", lambda: self.now)

    def step(self, module, batch, i):
        self.now += 0.2

    def run(self, *callbacks, ckpt_path=None, **arguments):
        module = self.lab.module(training_step=lambda *given: self.step(*given), validation_step=lambda *_: None)
        self.lab.trainer(*callbacks, **arguments).fit(module, data(40), data(1), ckpt_path=ckpt_path)

    def resume(self, hook, after, *callbacks, refresh_rate=1, interval=40, **arguments):
        """From a checkpoint that this hook saved after so many batches. Returns each epoch's last line."""

        def save(_, trainer, *__):
            if trainer.global_step == after:
                trainer.save_checkpoint("cut.ckpt")

        self.run(callback(**{hook: save}), val_check_interval=interval)
        if self.kind == "tqdm":
            self.bar = bars.LogFixProgressBar(refresh_rate, leave=True, min_interval=0)
        else:
            console = {"width": 200, "get_time": lambda: self.now}
            self.bar = bars.LogFixRichProgressBar(refresh_rate, leave=True, console_kwargs=console)
        self.run(self.bar, *callbacks, ckpt_path="cut.ckpt", val_check_interval=interval, **arguments)
        lines = re.split(r"[\r\n]", self.capsys.readouterr().out)
        assert not any(line.startswith("Training") and re.search(r" [1-9]\d*/", line) for line in lines)
        shown = (re.match(r"Epoch (\d)\S* .* (\d+/\S+) .*?([\d.?]+)it/s", line) for line in lines)
        return {int(line[1]): (line[2], line[3]) for line in shown if line}

    def seconds_left(self):
        bar = self.bar.train_progress_bar
        return bar.time_remaining if self.kind == "rich" else int(re.search(r"<00:(\d+)", str(bar))[1])


@pytest.fixture(params=["tqdm", "rich"])
def resumed(request, lab, monkeypatch, capsys):
    return Resumed(lab, monkeypatch, capsys, request.param)


@pytest.mark.parametrize(("hook", "interval"), [("on_train_batch_end", 40), ("on_validation_end", 25)])
def test_total_and_rate_are_right_after_a_resume(resumed, hook, interval):
    after = 35 if interval == 40 else 25
    lines = resumed.resume(hook, after, interval=interval, max_epochs=2)
    assert lines == {0: ("40/40", "5.00"), 1: ("40/40", "5.00")}


def test_remaining_time_is_right_after_a_resume(resumed):
    left = {}
    note = callback(on_train_batch_start=lambda *given: given[-1] == 23 and left.update(at_23=resumed.seconds_left()))
    resumed.resume("on_train_batch_end", 15, note)
    assert abs(left["at_23"] - 17 * 0.2) < 1


def test_an_epoch_with_only_its_validation_left_is_shown_as_done(resumed):
    lines = resumed.resume("on_validation_batch_end", 40, max_epochs=2)
    assert (lines[0][0], lines[1]) == ("40/40", ("40/40", "5.00"))


def test_a_resume_between_two_draws_does_not_overshoot(resumed):
    assert resumed.resume("on_train_batch_end", 15, refresh_rate=10) == {0: ("40/40", "5.00")}


def test_a_total_from_max_steps_includes_the_batches_before_the_resume(resumed):
    lines = resumed.resume("on_validation_end", 25, interval=25, max_epochs=-1, max_steps=30)
    assert lines == {0: ("30/30" if RELEASE >= (2, 5) else "30/40", "5.00")}


@pytest.mark.parametrize("name", ["LogFixProgressBar", "LogFixRichProgressBar"])
def test_a_bar_that_is_off_resumes_silently(lab, capsys, name):
    fit(lab, logs(), 4, max_steps=2).save_checkpoint("cut.ckpt")
    trainer = lab.trainer(getattr(bars, name)(refresh_rate=0), max_epochs=2)
    trainer.fit(lab.module(training_step=logs()), data(4), ckpt_path="cut.ckpt")
    assert (trainer.current_epoch, "Epoch" in capsys.readouterr().out) == (2, False)


def rich_values(lab, capsys, values, kind=bars.LogFixRichProgressBar, **arguments):
    fit(lab, lambda self, *_: self.log_dict(values, prog_bar=True), 1, kind(**WIDE, **arguments))
    shown = dict(re.findall(r"(\w+): (\S+)", capsys.readouterr().out))
    return [shown[name] for name in values]


def test_small_values_can_be_read(lab, capsys):
    values = {"a": 2e-5, "b": -1.234e-7, "c": 6e-4}
    assert rich_values(lab, capsys, values) == ["2e-05", "-1.23e-07", "0.0006"]


def test_other_values_look_as_on_the_stock_bar(lab, capsys):
    values = {"a": 0.0, "b": 0.001, "c": 0.5, "d": -1234.5678, "e": float("inf")}
    assert rich_values(lab, capsys, values) == rich_values(lab, capsys, values, lab.callbacks.RichProgressBar)


@pytest.mark.skipif(RELEASE < (2, 1), reason="the theme has no `metrics_format` yet")
def test_a_users_own_format_is_kept(lab, capsys):
    theme = lab.callbacks.progress.rich_progress.RichProgressBarTheme(metrics_format=".6f")
    assert rich_values(lab, capsys, {"a": 2e-5, "b": 0.5}, theme=theme) == ["0.000020", "0.500000"]
