"""Runs a generated program, and says what a user would see of it. It runs on stock if `lab.fix` is False.

The working directory must be `lab.folder`: all paths are relative, so that a cut run can move to another folder.
"""

import math
import random
import warnings
from importlib import import_module
from pathlib import Path

import numpy as np
import torch
from differential.programs import (
    DICTS,
    FORMS,
    METRICS,
    OPTIMIZER_HOOKS,
    STEP,
    Meter,
    Value,
    per_batch,
)
from torch.utils.data import DataLoader

import lightning_logfix


class Crash(Exception):
    """The planned end of a program's first part."""


def from_start(program, lab):
    """The run as plain data. If there is a `cut`, `resumed` does the rest."""
    return _Run(program, lab, resumes=False).observe()


def resumed(program, lab):
    """The run from the checkpoint that `from_start` left in this folder; None if it left none."""
    return _Run(program, lab, resumes=True).observe() if any(Path("cut").glob("*.ckpt")) else None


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
        elif per_batch(hook):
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
