"""Cases about `torch.compile`, the progress bar, the axes, error messages and the profiler."""

import contextlib
import io
import logging
import re
from collections.abc import Callable

import torch

from lightning_logfix._known_faults.case import CannotRun, case
from lightning_logfix._known_faults.lab import Lab, data


@case("A1", right=1.0)
def compiled_validation_mean(lab: Lab) -> object:
    """A compiled module logs 1, 2, 0 in validation"""
    model = lab.module(validation_step=lambda self, batch, i: self.log("v", batch.mean()))
    lab.trainer().validate(torch.compile(model, backend="aot_eager"), data([1, 2, 0]), verbose=False)
    return lab.values("v")[0]


@case("A1b", right=[1, 2.5])
def compiled_training_step(lab: Lab) -> object:
    """`self.log` in a compiled `training_step` with `fullgraph=True`: graphs, and the mean of 1 to 4"""
    graphs = []

    def backend(graph: torch.fx.GraphModule, inputs: list[torch.Tensor]) -> Callable[..., object]:
        graphs.append(graph)
        return graph.forward

    model = lab.module(training_step=lambda self, batch, i: self.log("t", batch.mean(), on_epoch=True))
    lab.trainer().fit(torch.compile(model, backend=backend, fullgraph=True), data([1, 2, 3, 4]))
    return [len(graphs), *lab.values("t_epoch")]


@case("A1b-inductor", right=2.5, needs="compiler")
def inductor_training_step(lab: Lab) -> object:
    """The same mean under a plain `torch.compile(module)`"""
    model = lab.module(training_step=lambda self, batch, i: self.log("t", batch.mean(), on_epoch=True))
    lab.trainer().fit(torch.compile(model), data([1, 2, 3, 4]))
    return lab.values("t_epoch")[0]


def _last_shown(lab: Lab, bar: object) -> float:
    model = lab.module(on_train_epoch_end=lambda self: self.log("e", float(self.current_epoch), prog_bar=True))
    with contextlib.redirect_stdout(io.StringIO()) as screen:
        lab.trainer(bar, max_epochs=4).fit(model, data(2))
    return float(re.findall(r"\be(?:=|: )(\d+\.?\d*)", screen.getvalue())[-1])


@case("A2", right=3)
def last_tqdm_bar(lab: Lab) -> object:
    """The last tqdm bar, with the epoch logged in `on_train_epoch_end` of 4 epochs"""
    return _last_shown(lab, lab.callbacks.TQDMProgressBar())


@case("A2-rich", right=3, needs="rich")
def last_rich_bar(lab: Lab) -> object:
    """The same in the Rich bar"""
    try:
        lab.trainer(lab.callbacks.RichProgressBar(), logfix=False).fit(lab.module(), data(1))
    except IndexError:
        raise CannotRun("this Lightning's Rich bar needs rich<14.1") from None
    return _last_shown(lab, lab.callbacks.RichProgressBar(console_kwargs={"width": 200}))


@case("A3", right=12, needs="tensorboard")
def validation_step_axis(lab: Lab) -> object:
    """Points that TensorBoard shows of 3 validations of 4 batches, with dataloaders reloaded"""
    model = lab.module(
        validation_step=lambda self, batch, i: self.log("v", 1.0, on_step=True),
        val_dataloader=lambda self: data(4),
    )
    lab.trainer(logger=lab.tensorboard(), max_epochs=3, reload_dataloaders_every_n_epochs=1).fit(model, data(2))
    return len(lab.tensorboard_points("v_step"))


@case("A3b", right=[6])
def last_step(lab: Lab) -> object:
    """The steps written in 7, with `log_every_n_steps=50`"""
    model = lab.module(training_step=lambda self, batch, i: self.log("t", 1.0))
    lab.trainer(log_every_n_steps=50).fit(model, data(7))
    return [x for x, _ in lab.points("t")]


@case("A4", right="key, shape, hook, line")
def non_scalar_message(lab: Lab) -> object:
    """What the error names when a tensor of shape (37, 5) is logged"""
    model = lab.module(training_step=lambda self, batch, i: self.log("per_class", torch.zeros(37, 5)))
    try:
        lab.trainer().fit(model, data(1))
    except ValueError as error:
        wanted = {"key": "per_class", "shape": "(37, 5)", "hook": "training_step", "line": f"{__file__}:"}
        return ", ".join(name for name, text in wanted.items() if text in str(error))
    return "no error"


def _profiler_reports(lab: Lab, level: int, training_step: Callable[..., None]) -> int:
    screen = io.StringIO()
    logger = logging.getLogger(lab.lightning.__name__)
    logger.handlers, logger.propagate = [logging.StreamHandler(screen)], False
    logger.setLevel(level)
    with contextlib.redirect_stdout(screen), contextlib.suppress(SystemExit):
        lab.trainer(profiler="simple").fit(lab.module(training_step=training_step), data(2))
    return screen.getvalue().count("Profiler Report")


@case("A4b", right=1)
def profiler_after_interrupt(lab: Lab) -> object:
    """Profiler reports after Ctrl-C"""

    def interrupt(*_: object) -> None:
        raise KeyboardInterrupt

    return _profiler_reports(lab, logging.INFO, interrupt)


@case("A4b-silenced", right=1)
def profiler_with_silent_logger(lab: Lab) -> object:
    """Profiler reports with Lightning's Python logger silenced"""
    return _profiler_reports(lab, logging.ERROR, lambda *_: None)


@case("A5", right=[0, 1, 2], needs="tensorboard")
def epoch_axis(lab: Lab) -> object:
    """The x of epoch values in TensorBoard, at 4 steps an epoch"""
    model = lab.module(training_step=lambda self, batch, i: self.log("t", 1.0, on_step=False, on_epoch=True))
    lab.trainer(logger=lab.tensorboard(), max_epochs=3).fit(model, data(4))
    return [x for x, _ in lab.tensorboard_points("t")]
