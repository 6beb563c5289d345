"""Generated logging programs, and a plain-Python account of what they must write."""

import math
from dataclasses import dataclass

import torch
from hypothesis import strategies as st

FORMULAS = {
    "mean": lambda pairs: sum(v * w for v, w in pairs) / sum(w for _, w in pairs),
    "sum": lambda pairs: sum(v for v, _ in pairs),
    "min": lambda pairs: min(v for v, _ in pairs),
    "max": lambda pairs: max(v for v, _ in pairs),
    "last": lambda pairs: pairs[-1][0],
    "rms": lambda pairs: math.sqrt(sum(v * v * w for v, w in pairs) / sum(w for _, w in pairs)),
    "geomean": lambda pairs: math.exp(sum(math.log(v) * w for v, w in pairs) / sum(w for _, w in pairs)),
}
FORMS = {"float": float, "int": int, "tensor": lambda v: torch.tensor(float(v)), "int tensor": torch.tensor}


@dataclass(frozen=True)
class Site:
    name: str
    hook: str
    form: str
    reduction: str
    on_step: bool
    on_epoch: bool
    sized: bool
    calls: tuple  # for each batch, the (value, batch_size) of each call

    def tag(self, level):
        return f"{self.name}_{level}" if self.on_step and self.on_epoch else self.name


@dataclass(frozen=True)
class Program:
    sites: tuple
    lengths: tuple  # of the batches
    epochs: int
    accumulate: int
    interval: int
    step_values: str

    def run(self, lab, *callbacks, logfix=True, ckpt_path=None):
        def hook(name):
            def log(module, *arguments):
                for site in (site for site in self.sites if site.hook == name):
                    for value, size in site.calls[arguments[-1]]:
                        module.log(
                            site.name,
                            FORMS[site.form](value + module.current_epoch),
                            on_step=site.on_step,
                            on_epoch=site.on_epoch,
                            reduce_fx=site.reduction,
                            batch_size=size if site.sized else None,
                        )

            return log

        lengths = self.lengths
        # The length goes by the index, because a resumed dataloader starts over.
        resize = {"on_before_batch_transfer": lambda m, *_: torch.zeros(lengths[m.trainer.fit_loop.batch_idx + 1])}
        model = lab.module(**{site.hook: hook(site.hook) for site in self.sites}, **resize)
        trainer = lab.trainer(
            *callbacks,
            logfix=logfix and {"step_values": self.step_values},
            max_epochs=self.epochs,
            accumulate_grad_batches=self.accumulate,
            log_every_n_steps=self.interval,
        )
        trainer.fit(model, torch.utils.data.DataLoader(range(len(lengths))), ckpt_path=ckpt_path)
        return {tag: lab.points(tag) for _, row in lab.rows for tag in row if tag != "epoch"}

    def expected(self):
        points = {}
        for site in self.sites:
            if site.on_epoch:
                points[site.tag("epoch")] = self._epoch_points(site)
            if site.on_step:
                points[site.tag("step")] = self._written(site, self._steps(site))
        return {tag: found for tag, found in points.items() if found}

    def _epoch_points(self, site):
        steps = math.ceil(len(self.lengths) / self.accumulate)
        pairs = [
            (v, w if site.sized else n) for calls, n in zip(site.calls, self.lengths, strict=True) for v, w in calls
        ]
        epochs = range(self.epochs) if pairs else ()
        return [((e + 1) * steps - 1, FORMULAS[site.reduction]([(v + e, w) for v, w in pairs])) for e in epochs]

    def _steps(self, site):
        """(x, value, weight) of each step at which the site logs."""
        starts = [(e, b) for e in range(self.epochs) for b in range(0, len(self.lengths), self.accumulate)]
        for x, (epoch, start) in enumerate(starts):
            last_calls = [calls[-1] for calls in site.calls[start : start + self.accumulate] if calls]
            pairs = [(v + epoch, w if site.sized else 1) for v, w in last_calls]
            if site.reduction == "mean" and site.form != "tensor":
                pairs = pairs[-1:]
            if pairs:
                yield x, FORMULAS[site.reduction](pairs), sum(w for _, w in pairs) if site.sized else 1

    def _written(self, site, steps):
        windows = {}
        for step in steps:
            windows.setdefault(step[0] if self.step_values == "all" else step[0] // self.interval, []).append(step)
        keeps_last = self.step_values == "latest" or (site.reduction == "mean" and "int" in site.form)
        return [
            (window[-1][0], window[-1][1] if keeps_last else FORMULAS[site.reduction]([s[1:] for s in window]))
            for window in windows.values()
        ]


@st.composite
def programs(draw, like_stock=False):
    """With `like_stock`, only programs that stock gets right."""
    lengths = draw(st.lists(st.integers(1, 4), min_size=2, max_size=6))
    call = st.tuples(st.integers(1, 50), st.integers(1, 5))
    calls = st.lists(call, min_size=int(like_stock), max_size=2).map(tuple)
    sites = tuple(
        Site(
            f"k{n}",
            draw(st.sampled_from(["training_step", "on_train_batch_start", "on_train_batch_end"])),
            draw(st.sampled_from(list(FORMS))),
            draw(st.sampled_from(list(FORMULAS)[: 4 if like_stock else None])),
            *draw(st.sampled_from([(True, False), (False, True), (True, True)])),
            draw(st.booleans()),
            tuple(draw(calls) for _ in lengths),
        )
        for n in range(draw(st.integers(1, 4)))
    )
    if like_stock:
        return Program(sites, tuple(lengths), draw(st.integers(1, 2)), 1, 1, "latest")
    cadence = draw(st.integers(1, 3)), draw(st.integers(1, 3)), draw(st.integers(1, 4))
    return Program(sites, tuple(lengths), *cadence, draw(st.sampled_from(["latest", "mean", "all"])))
