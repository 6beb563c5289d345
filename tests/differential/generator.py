"""Seeded logging programs: `generate(seed)` describes one, and `Program.run(lab)` says what a user would see of it.

A program runs on stock if `lab.fix` is False. Those generated for audit mode keep to calls that stock accepts.
The working directory must be `lab.folder`: all paths are relative, so that a cut run can move to another folder.
"""

import math
import random
import warnings
from dataclasses import MISSING, dataclass, field, fields
from importlib import import_module
from pathlib import Path

import numpy as np
import torch
import torchmetrics
from torch.utils.data import DataLoader

import lightning_logfix

STEP = {"train": "training_step", "validation": "validation_step", "test": "test_step"}
OPTIMIZER_HOOKS = ("on_before_backward", "on_after_backward", "on_before_optimizer_step", "on_before_zero_grad")
DICTS = ("callback_metrics", "logged_metrics", "progress_bar_metrics")
NAMES = ("loss", "acc", "score", "tokens", "lr", "best", "f1", "auroc", "rmse", "ppl", "mAP")  # some trigger rules
FORMS = {
    "float": float,
    "int": round,
    "big int": lambda v: 2**24 + round(v),
    "np.float32": np.float32,
    "np.float64": np.float64,
    "np.int64": lambda v: np.int64(round(v)),
    "tensor": torch.tensor,
    "tensor[1]": lambda v: torch.tensor([v]),
    "grad tensor": lambda v: torch.tensor(v, requires_grad=True) * 1,
    "double tensor": lambda v: torch.tensor(v, dtype=torch.float64),
    "half tensor": lambda v: torch.tensor(v, dtype=torch.float16),
    "int tensor": lambda v: torch.tensor(round(v)),
}
METRICS = {
    "mean": torchmetrics.MeanMetric,
    "sum": torchmetrics.SumMetric,
    "max": torchmetrics.MaxMetric,
    "rmse": lambda: torchmetrics.MeanSquaredError(squared=False),
    "collection": lambda: torchmetrics.MetricCollection(
        {"mae": torchmetrics.MeanAbsoluteError(), "mse": torchmetrics.MeanSquaredError()}
    ),
    "vector": lambda: torchmetrics.classification.MulticlassRecall(3, average=None),
}


class Crash(Exception):
    """The planned end of a program's first part."""


class Brief:
    def __repr__(self):
        """Without the defaults, so that a description is short enough to read."""
        defaults = {f.name: f.default if f.default_factory is MISSING else f.default_factory() for f in fields(self)}
        shown = (f"{name}={getattr(self, name)!r}" for name in defaults if getattr(self, name) != defaults[name])
        return f"{type(self).__name__}({', '.join(shown)})"


@dataclass(frozen=True, repr=False)
class Value(Brief):
    """A `self.log` call with a plain value."""

    name: str
    stage: str
    hook: str
    form: str
    arguments: dict = field(default_factory=dict)
    in_callback: bool = False
    log_dict: bool = False  # logs a second key too
    size: str | None = None  # `batch_size` as an "int" or a "tensor"
    when: str = "always"  # or "sometimes", "first batch", "even epochs", "late", "twice", "by rank", "rank 0"
    nonfinite: str | None = None  # now and then "nan" or "inf", or "empty": NaN with `batch_size=0`


@dataclass(frozen=True, repr=False)
class Meter(Brief):
    """A Metric that a stage's step feeds. Meters with one `attribute` share it."""

    name: str
    stage: str
    attribute: str
    kind: str
    feed: str  # "forward" or "update"
    logs: str  # in the step: "object", "result", "running"; at the epoch's end: "object at end", "compute"
    arguments: dict = field(default_factory=dict)
    reset: bool = False  # at the epoch's end


@dataclass(frozen=True, repr=False)
class Cut(Brief):
    """Where the first part leaves a checkpoint."""

    kind: str  # ModelCheckpoint by "step" or "epoch", "save" from a hook, "crash", or "stop" by `max_steps`
    at: int  # picks the file, the hook's call or the step
    hook: str | None = None
    ranks: int = 1  # of the resumed run


@dataclass(frozen=True, repr=False)
class Program(Brief):
    seed: int
    mode: str
    ranks: int
    sites: tuple
    batches: dict  # for each stage, the number of batches in each dataloader
    batch_size: int
    trainer: dict
    options: dict = field(default_factory=dict)
    monitors: tuple = ()  # (kind, arguments)
    bar: str | None = None
    reads: tuple = ()  # the hooks that read the Trainer's dicts
    manual: bool = False
    data: str = "plain"  # or "stateful", "time-major"
    stop_at: int | None = None  # the step that sets `should_stop`
    before: tuple = ()  # calls of the Trainer before the fit
    after: tuple = ()
    cut: Cut | None = None
    on_rank_zero: tuple = ()  # (hook, "read" or "dump"): what a callback does on that rank alone

    def describe(self):
        return "\n".join([repr(Program(**{**vars(self), "sites": ...})), *(f"  {site}" for site in self.sites)])

    def run(self, lab):
        """The run from its start, as plain data. If there is a `cut`, `resume` does the rest."""
        return _Run(self, lab, resumes=False).observe()

    def resume(self, lab):
        """The run from the checkpoint that `run` left in this folder; None if it left none."""
        return _Run(self, lab, resumes=True).observe() if any(Path("cut").glob("*.ckpt")) else None


def generate(seed, ranks=1, mode=None):
    """With no `mode`, a third of the seeds are for audit mode."""
    draw = _Draw(seed)
    drawn = draw.pick("fix", "fix", "audit")
    return draw.program(seed, ranks, mode or drawn)


class _Draw(random.Random):
    def chance(self, probability):
        return self.random() < probability

    def pick(self, *choices):
        return self.choice(choices)

    def some(self, **choices):
        """Each argument is (probability, *values)."""
        return {name: self.choice(values) for name, (chance, *values) in choices.items() if self.chance(chance)}

    def program(self, seed, ranks, mode):
        self.ranks, self.fixes = ranks, mode == "fix"
        batches = {"train": (self.randint(2, 6),)}
        for stage, probability in (("validation", 0.75), ("test", 0.3)):
            if self.chance(probability):
                batches[stage] = tuple(self.randint(1, 3) for _ in range(self.pick(1, 1, 2)))
        manual = self.chance(0.08)
        trainer = self.trainer(batches, manual)
        steps = trainer["max_epochs"] * math.ceil(batches["train"][0] / trainer.get("accumulate_grad_batches", 1))
        trainer |= self.some(max_steps=(0.12, self.randint(1, steps)))
        sites = self.sites(list(batches))
        stages = ["train", *batches]
        calls = [call for call, stage in (("validate", "validation"), ("test", "test")) if stage in batches]
        return Program(
            seed,
            mode,
            ranks,
            sites,
            batches,
            self.randint(1, 4),
            trainer,
            self.options(sites),
            self.monitors(sites, batches),
            self.pick(None, None, None, None, "tqdm", "rich", "logfix tqdm", "logfix rich"),
            tuple(sorted({self.hook(self.choice(stages), True) for _ in range(self.pick(0, 0, 1, 3))})),
            manual,
            self.pick("plain", "plain", "plain", "plain", "stateful", "time-major"),
            self.randint(1, steps) if self.chance(0.1) else None,
            tuple(call for call in calls if self.chance(0.07)),
            tuple(call for call in calls if self.chance(0.9 if call == "test" else 0.25)),
            self.cut(batches, trainer["max_epochs"], steps) if self.chance(0.35) else None,
        )

    def trainer(self, batches, manual):
        arguments = {"max_epochs": self.pick(1, 2, 2, 3)}
        arguments |= self.some(
            accumulate_grad_batches=(0 if manual else 0.4, 2, 3),
            log_every_n_steps=(0.55, 2, 3, 50),
            use_distributed_sampler=(0.3 * (self.ranks > 1), True),
        )
        if "validation" in batches:
            arguments |= self.some(
                num_sanity_val_steps=(0.35, 1, 2),
                val_check_interval=(0.3, 0.5, self.randint(1, batches["train"][0])),
                check_val_every_n_epoch=(0.2, 2),
            )
            if isinstance(arguments.get("val_check_interval"), int) and self.chance(0.3):
                arguments["check_val_every_n_epoch"] = None
        return arguments

    def hook(self, stage, reads=False):
        """Reading is allowed in some hooks where logging is not."""
        hooks = [STEP[stage]] * 5 + [f"on_{stage}_batch_start", f"on_{stage}_start", f"on_{stage}_epoch_start"]
        hooks += [f"on_{stage}_batch_end", f"on_{stage}_epoch_end"] * 2
        hooks += OPTIMIZER_HOOKS if stage == "train" else ()
        return self.choice(hooks[4:] + [f"on_{stage}_end"] * 2 if reads else hooks)

    def sites(self, stages):
        sites = {}
        for stage in [*stages, *(self.choice(["train", *stages]) for _ in range(self.randint(0, 5)))]:
            name = self.choice(NAMES) if self.chance(0.12) else f"{stage.removesuffix('idation')}_{self.choice(NAMES)}"
            name = self.choice(list(sites.values())).name if sites and self.chance(0.08) else name
            site = self.meter(name, stage, list(sites.values())) if self.chance(0.3) else self.value(name, stage)
            sites.setdefault((stage, name if self.chance(0.9) else len(sites)), site)
        if self.chance(0.12):
            stage = self.choice(stages)
            hook = self.pick(STEP[stage], f"on_{stage}_epoch_end")
            sites["step"] = Value("step", stage, hook, self.pick("float", "int", "big int", "tensor"))
        return tuple(sites.values())

    def flags(self, per_batch):
        flags = self.some(prog_bar=(0.3, True), logger=(0.1, False, False, True))
        if per_batch and self.chance(0.75):
            flags["on_step"], flags["on_epoch"] = self.pick((True, False), (False, True), (True, True), (True, True))
        return flags

    def value(self, name, stage):
        hook = self.hook(stage)
        several = self.ranks > 1
        reductions = ("mean", "sum", "sum", "min", "max") + ("last", "rms", "geomean") * self.fixes
        arguments = self.flags(_per_batch(hook)) | self.some(
            reduce_fx=(0.45, *reductions),
            sync_dist=(0.5 if several else 0.1, True),
            rank_zero_only=(0.1 if several else 0.03, True),
            add_dataloader_idx=(0.1 * self.fixes, False),
        )
        if self.chance(0.01):
            arguments |= self.pick({"reduce_fx": "median"}, {"on_step": False, "on_epoch": False})  # refused
        when = self.pick("sometimes", "first batch", "even epochs", "late", "twice") if self.chance(0.3) else "always"
        # Stock hangs when ranks log different synced keys, and each hang costs seconds.
        if several and self.chance(0.05 if arguments.get("sync_dist") and not self.fixes else 0.2):
            when = self.pick("by rank", "rank 0")
        form = self.pick("float", "tensor", "tensor") if self.chance(0.5) else self.choice(list(FORMS))
        return Value(
            name,
            stage,
            hook,
            form,
            arguments,
            hook != STEP[stage] and self.chance(0.35),
            self.chance(0.2),
            self.pick(None, None, None, "int", "int", "tensor"),
            when,
            self.pick("nan", "nan", "inf", "empty") if "int" not in form and self.chance(0.15) else None,
        )

    def meter(self, name, stage, earlier):
        others = [site for site in earlier if isinstance(site, Meter)]
        if others and self.chance(0.3):
            other = self.choice(others)
            attribute, kind = other.attribute, other.kind
        else:
            attribute, kind = f"metric{len(earlier)}", self.choice(list(METRICS)[: None if self.fixes else -1])
        logs = self.pick("object", "object", "object at end", "compute", "compute", "result", "running")
        if kind == "vector" and "object" not in logs:
            logs = "object"
        feed = "forward" if logs == "result" else self.pick("forward", "update")
        arguments = self.flags(logs in ("object", "result", "running"))
        return Meter(
            name, stage, attribute, kind, feed, logs, arguments, self.chance(0.15 if "object" in logs else 0.6)
        )

    def options(self, sites):
        plain = [site for site in sites if isinstance(site, Value) and site.name != "step" and _per_batch(site.hook)]
        pattern = f"*{self.choice(plain).name[-3:]}" if plain and self.chance(0.8) else "absent*"
        overrides = {"reduce_fx": "rms"}, {"reduce_fx": "last"}, {"on_epoch": True}, {"prog_bar": True}
        return self.some(
            epoch_axis=(0.25, "epoch", "step"),
            step_values=(0.4, "mean", "all"),
            nonfinite=(0.25, "skip", "skip", "raise"),
            keys=(0.12, *({pattern: override} for override in overrides)),
            sync=(0.2 * (self.ranks > 1), "explicit"),
            drop_padding=(0.4 * (self.ranks > 1), True),
            ignore=(0.08, ["batch-averaged-metric"], ["nonfinite-value:tra*", "key-collision"]),
            strict=(0.04, True),
        )

    def monitors(self, sites, batches):
        names = [
            site.name + "/dataloader_idx_0" * (len(batches[site.stage]) > 1 and _has_suffix(site))
            for site in sites
            if site.stage != "test" and _can_be_monitored(site)
        ]
        kinds = {
            "checkpoint": {"save_top_k": self.pick(1, 2)} | self.some(save_on_train_epoch_end=(0.3, False, True)),
            "step checkpoint": {"save_top_k": self.pick(1, 2), "every_n_train_steps": self.randint(1, 3)},
            "early stopping": {"patience": self.randint(0, 2), "strict": self.chance(0.1)},
            "plateau": {"interval": self.pick("epoch", "epoch", "step"), "strict": self.chance(0.1)},
        }
        chosen = [kind for kind in kinds if names and self.chance(0.2)]
        return tuple((kind, {"monitor": self.choice(names), **kinds[kind]}) for kind in chosen)

    def cut(self, batches, epochs, steps):
        kind = self.pick("step", "step", "step", "epoch", "save", "crash", "crash", "stop")
        ranks = self.randint(1, 3) if self.ranks > 1 and self.chance(0.25) else self.ranks
        if kind not in ("save", "crash"):
            return Cut(kind, self.randint(1, max(steps - 1, 1)), ranks=ranks)
        calls = dict.fromkeys(("on_train_batch_start", "on_train_batch_end"), epochs * batches["train"][0])
        calls["on_train_epoch_end"] = epochs
        if kind == "crash":
            calls["training_step"] = epochs * batches["train"][0]
            calls |= {"validation_step": sum(batches["validation"]) + 1} if "validation" in batches else {}
        hook = self.choice(list(calls))
        return Cut(kind, self.randint(1, calls[hook]), hook, ranks)


def _per_batch(hook):
    return "batch" in hook or not hook.endswith(("_start", "_end"))


def _has_suffix(site):
    per_batch = _per_batch(site.hook) if isinstance(site, Value) else site.logs not in ("object at end", "compute")
    return per_batch and site.arguments.get("add_dataloader_idx", True)


def _can_be_monitored(site):
    if site.stage != "train" and site.arguments.get("on_epoch") is False:
        return False
    return site.kind not in ("collection", "vector") if isinstance(site, Meter) else site.name != "step"


def plain(value):
    """Without tensors or classes of either package, and with the types that a user would get."""
    if isinstance(value, torch.Tensor):
        return str(value.dtype), value.tolist()
    if isinstance(value, dict):
        return {str(name): plain(entry) for name, entry in value.items()}
    if isinstance(value, list | tuple):
        return [plain(entry) for entry in value]
    if isinstance(value, np.generic):
        return type(value).__name__, value.item()
    return str(value) if isinstance(value, str) else value


class _Stateful:
    def __init__(self, loader):
        self.batches, self.position = list(loader), 0

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        self.position %= len(self.batches)
        while self.position < len(self.batches):
            self.position += 1
            yield self.batches[self.position - 1]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def _time_major(samples):
    return torch.stack(samples).expand(7, -1), torch.stack(samples)


class _Run:
    def __init__(self, program, lab, resumes):
        self.program, self.lab, self.resumes = program, lab, resumes
        self.cut = None if resumes else program.cut
        self.cut_calls = 0
        self.seen = {"reads": [], "results": [], "tensorboard rows": [], "error": None}

    def observe(self):
        lab, seen = self.lab, self.seen
        trainer, module = self.trainer(), self.module()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                self.drive(trainer, module)
            except Exception as error:
                seen["error"], seen["error text"] = type(error).__name__, str(error)
        ours = (warning for warning in caught if issubclass(warning.category, lightning_logfix.LogFixWarning))
        seen["warnings"] = {str(warning.message) for warning in ours}
        seen["rows"] = plain(lab.rows)
        # After an error stock's dicts may raise it again, or start a collective that no other rank joins.
        if not seen["error"] or (lab.fix and self.program.mode == "fix"):
            seen["dicts"] = self.dicts(trainer)
        seen["global_step"] = trainer.global_step
        seen["weight"] = module.weight.item()
        seen["lr"] = [optimizer.param_groups[0]["lr"] for optimizer in trainer.optimizers]
        seen["best"] = [plain(getattr(c, "best_k_models", {})) for c in trainer.checkpoint_callbacks]
        if lab.rank == 0:
            seen["checkpoints"] = {path.as_posix() for path in Path().glob("*/*.ckpt")}
        if lab.logfix:
            seen["history"] = plain(dict(lab.logfix.history))
            names = "message", "fix", "logged", "correct"
            seen["findings"] = {
                f"{finding.rule}:{finding.key}": {name: plain(getattr(finding, name)) for name in names}
                for finding in lab.logfix.findings
            }
        return seen

    def drive(self, trainer, module):
        program, path = self.program, None

        def evaluate(calls):
            for call in calls:
                loaders = self.loaders("validation" if call == "validate" else "test")
                self.seen["results"].append(plain(getattr(trainer, call)(module, loaders, verbose=False)))

        if self.resumes:
            files = sorted(Path("cut").glob("*.ckpt"), key=lambda file: (len(file.name), file.name))
            path = files[(program.cut.at - 1) % len(files)].as_posix()
        else:
            evaluate(program.before)
        (train,) = self.loaders("train")
        train = _Stateful(train) if program.data == "stateful" else train
        trainer.fit(module, train, self.loaders("validation") or None, ckpt_path=path)
        if self.cut is None:
            evaluate(program.after)
        elif self.cut.kind == "stop":
            trainer.save_checkpoint("cut/stop.ckpt")

    def loaders(self, stage):
        program, lab = self.program, self.lab
        size, loaders = program.batch_size, []
        split = program.trainer.get("use_distributed_sampler") and (stage, program.data) != ("train", "stateful")
        for index, batches in enumerate(program.batches.get(stage, ())):
            # Ranks have as many batches as each other, but their last ones differ in size.
            dice = self.dice(stage, index, 0 if split else lab.rank)
            count = batches * size - dice.randrange(size)
            count = max(count * lab.ranks - dice.randrange(lab.ranks), lab.ranks) if split else count
            collate = _time_major if program.data == "time-major" else None
            loaders.append(DataLoader(torch.arange(count) / 4, batch_size=size, collate_fn=collate))
        return loaders

    def dice(self, *place):
        """Numbers go by the place in the run, so that a resumed run draws the same ones."""
        return random.Random(repr((self.program.seed, *place)))

    def trainer(self):
        program, lab, cut = self.program, self.lab, self.cut
        arguments = dict(program.trainer)
        hooks = {site.hook for site in program.sites if isinstance(site, Value) and site.in_callback}
        hooks |= {hook for hook in program.reads if hook not in STEP.values()}
        hooks |= {hook for hook, _ in program.on_rank_zero}
        callbacks = [type("Logs", (lab.lightning.Callback,), {h: self.callback_hook(h) for h in sorted(hooks)})()]
        for kind, settings in program.monitors:
            if kind == "early stopping":
                callbacks.append(lab.callbacks.EarlyStopping(**settings))
            elif kind != "plateau":
                name = "{epoch}-{step}-{" + settings["monitor"] + ":.3f}"
                callbacks.append(self.checkpoint(kind.replace(" ", "_"), filename=name, **settings))
        if cut and cut.kind in ("step", "epoch"):
            callbacks.append(self.checkpoint("cut", every_n_train_steps=1 if cut.kind == "step" else None))
        elif cut and cut.kind == "crash":
            callbacks.append(lab.callbacks.OnExceptionCheckpoint("cut", "crash"))
        elif cut and cut.kind == "stop":
            arguments["max_steps"] = cut.at
        arguments["enable_checkpointing"] = any(isinstance(c, lab.callbacks.Checkpoint) for c in callbacks)
        callbacks += [self.bar()] if program.bar else []
        loggers = [lab.recorder(), self.tensorboard()]
        rows = lab.rows
        trainer = lab.trainer(*callbacks, logfix={"mode": program.mode, **program.options}, logger=loggers, **arguments)
        lab.rows = rows  # `trainer` has made a recorder of its own
        return trainer

    def checkpoint(self, folder, **arguments):
        saver = self.lab.checkpoint(**arguments)
        saver.dirpath = folder  # the constructor makes it absolute, and forgets its best files if that has changed
        return saver

    def bar(self):
        kind, lab = self.program.bar, self.lab
        if not kind.startswith("logfix"):
            return lab.callbacks.RichProgressBar() if kind == "rich" else lab.callbacks.TQDMProgressBar()
        home = "lightning_logfix" + ".pytorch_lightning" * (lab.lightning.__name__ == "pytorch_lightning")
        name = "LogFixRichProgressBar" if "rich" in kind else "LogFixProgressBar"
        return getattr(import_module(home), name)(min_interval=0)  # or its reads would go by the clock

    def tensorboard(self):
        rows = self.seen["tensorboard rows"]

        class Board(self.lab.loggers.TensorBoardLogger):
            """Gets the epoch axis by its class, and writes no events."""

            experiment = property(lambda self: self)

            def log_metrics(self, metrics, step=None):
                rows.append(plain((step, metrics)))

            def nothing(self, *args, **kwargs):
                pass

            add_text = flush = log_graph = log_hyperparams = save = finalize = nothing

        return Board(".", name="board", version=0)

    def callback_hook(self, hook):
        return lambda _, trainer, module, *args, **__: self.act(module, hook, args, in_callback=True)

    def module_hook(self, hook):
        if hook in ("validation_step", "test_step"):
            return lambda module, batch, i, dataloader_idx=0: self.act(module, hook, (batch, i, dataloader_idx))
        return lambda module, *args, **_: self.act(module, hook, args)

    def module(self):
        program = self.program
        meters = [site for site in program.sites if isinstance(site, Meter)]
        # Only the hooks in use, because LogFix's timing depends on which ones a module overrides.
        hooks = {STEP[stage] for stage in program.batches}
        hooks |= {site.hook for site in program.sites if isinstance(site, Value) and not site.in_callback}
        hooks |= {f"on_{m.stage}_epoch_end" for m in meters if m.reset or m.logs in ("object at end", "compute")}
        hooks |= {self.cut.hook} if self.cut and self.cut.hook else set()
        parts = {hook: self.module_hook(hook) for hook in sorted(hooks)}
        parts |= {meter.attribute: METRICS[meter.kind]() for meter in meters}
        if (plateau := dict(program.monitors).get("plateau")) and not program.manual:

            def configure_optimizers(module):
                optimizer = torch.optim.SGD(module.parameters(), lr=1.0)
                scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
                return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, **plateau}}

            parts["configure_optimizers"] = configure_optimizers
        return self.lab.module(**parts, automatic_optimization=not program.manual)

    def act(self, module, hook, args, in_callback=False):
        program, trainer = self.program, module.trainer
        batch, index, loader = None, 0, 0
        if hook in OPTIMIZER_HOOKS:
            index = trainer.fit_loop.epoch_loop.batch_idx
        elif _per_batch(hook):
            batch, index, loader = (*args[hook.endswith("_batch_end") :], 0)[:3]
            batch = batch[1] if program.data == "time-major" else batch
        place = trainer.current_epoch, index, loader, 0 if trainer.training else trainer.global_step
        sites = list(enumerate(program.sites))
        if program.seed % 5 == 0 and self.lab.rank % 2:
            sites.sort(key=lambda entry: -entry[0] if isinstance(entry[1], Value) else 1)  # ranks differ in order
        for number, site in sites:
            if isinstance(site, Meter):
                if not in_callback:
                    self.use_meter(module, site, hook, batch, self.dice(number, *place, self.lab.rank))
            elif (site.hook, site.in_callback) == (hook, in_callback):
                self.log_value(module, site, batch, (number, *place))
        if hook == "training_step":
            if program.manual:
                module.manual_backward(module.weight * 1)
                module.log("after_backward", 1.0, reduce_fx="sum", on_epoch=True)
                module.optimizers().step()
            if program.stop_at is not None and trainer.global_step + 1 >= program.stop_at:
                trainer.should_stop = True
        if hook in program.reads and in_callback == (hook not in STEP.values()):
            self.seen["reads"].append({f"{hook} {place}": self.dicts(trainer)})
        if self.cut and hook == self.cut.hook and not in_callback and trainer.state.fn == "fit":
            self.cut_calls += not trainer.sanity_checking
            if self.cut_calls == self.cut.at:
                if self.cut.kind == "crash":
                    raise Crash
                trainer.save_checkpoint("cut/save.ckpt")
        if in_callback and self.lab.rank == 0:
            if (hook, "read") in program.on_rank_zero:
                self.seen["reads"].append({f"{hook} {place} alone": self.dicts(trainer)})
            if (hook, "dump") in program.on_rank_zero:
                trainer._checkpoint_connector.dump_checkpoint()
        if hook == "training_step" and not program.manual:
            return (module.weight - batch.mean()) ** 2 / 8  # so that the weight depends on each batch and rank
        return None

    @staticmethod
    def dicts(trainer):
        return {name: plain(dict(getattr(trainer, name))) for name in DICTS}

    def log_value(self, module, site, batch, place):
        _, epoch, index, *_ = place
        dice = self.dice(*place, self.lab.rank)
        calls = {
            "always": 1,
            "twice": 2,
            "sometimes": self.dice(*place).random() < 0.5,
            "by rank": dice.random() < 0.5,
            "rank 0": self.lab.rank == 0,
            "first batch": index == 0,
            "even epochs": epoch % 2 == 0,
            "late": module.global_step >= 2,
        }[site.when]
        for _ in range(calls):
            # Eighths add up exactly, in any order.
            number = dice.randint(1, 160) / 8 + (0 if batch is None else batch.mean().item())
            size = dice.randint(1, 5) if site.size else None
            if site.name == "step":
                number = 10.0 * module.global_step
            if site.nonfinite and dice.random() < 0.3:
                number = math.inf if site.nonfinite == "inf" else math.nan
                size = 0 if site.nonfinite == "empty" else size
            arguments = {**site.arguments, "batch_size": torch.tensor(size) if site.size == "tensor" else size}
            form = FORMS[site.form]
            if site.log_dict:
                module.log_dict({site.name: form(number), f"{site.name}/twin": form(number * 2)}, **arguments)
            else:
                module.log(site.name, form(number), **arguments)

    def use_meter(self, module, meter, hook, batch, dice):
        metric = getattr(module, meter.attribute)

        def log(value):
            if meter.kind == "collection":
                module.log_dict({f"{meter.name}_{name}": part for name, part in value.items()}, **meter.arguments)
            else:
                module.log(meter.name, value, **meter.arguments)

        if hook == STEP[meter.stage]:
            values = batch + dice.randint(1, 160) / 8
            inputs = (values, batch) if meter.kind in ("rmse", "collection") else (values,)
            inputs = (values.long() % 3, (batch * 4).long() % 3) if meter.kind == "vector" else inputs
            result = metric(*inputs) if meter.feed == "forward" else metric.update(*inputs)
            if meter.logs in ("object", "result", "running"):
                log(metric if meter.logs == "object" else result if meter.logs == "result" else metric.compute())
        elif hook == f"on_{meter.stage}_epoch_end":
            if meter.logs in ("object at end", "compute"):
                log(metric.compute() if meter.logs == "compute" else metric)
            if meter.reset:
                metric.reset()
