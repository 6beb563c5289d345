"""Draws a logging program from a seed. Those for audit mode keep to calls that stock accepts."""

import math
import random

from differential.programs import (
    FORMS,
    METRICS,
    NAMES,
    OPTIMIZER_HOOKS,
    STEP,
    Cut,
    Meter,
    Program,
    Value,
    per_batch,
)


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
        arguments = self.flags(per_batch(hook)) | self.some(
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
        plain = [site for site in sites if isinstance(site, Value) and site.name != "step" and per_batch(site.hook)]
        pattern = f"*{self.choice(plain).name[-3:]}" if plain and self.chance(0.8) else "absent*"
        overrides = {"reduce_fx": "rms"}, {"reduce_fx": "last"}, {"on_epoch": True}, {"prog_bar": True}
        return self.some(
            epoch_axis=(0.25, "epoch", "step"),
            step_values=(0.4, "mean", "all"),
            nonfinite=(0.25, "skip", "skip", "raise"),
            keys=(0.12, *({pattern: override} for override in overrides)),
            sync=(0.2 * (self.ranks > 1), "explicit"),
            drop_padding=(0.4 * (self.ranks > 1), True, False),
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


def _has_suffix(site):
    in_batch = per_batch(site.hook) if isinstance(site, Value) else site.logs not in ("object at end", "compute")
    return in_batch and site.arguments.get("add_dataloader_idx", True)


def _can_be_monitored(site):
    if site.stage != "train" and site.arguments.get("on_epoch") is False:
        return False
    return site.kind not in ("collection", "vector") if isinstance(site, Meter) else site.name != "step"
