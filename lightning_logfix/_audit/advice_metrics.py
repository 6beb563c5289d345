"""Fixes for the way in which a Metric is updated, reset and shared."""

import ast
import re
from collections.abc import Sequence
from copy import deepcopy
from itertools import product

from torchmetrics import Metric, MetricCollection

from lightning_logfix._audit import advice_hooks as hooks
from lightning_logfix._audit.advice import Advice, contained_advice
from lightning_logfix._audit.advice_objects import home_of
from lightning_logfix._audit.advice_paths import Step, holds_only_metrics, unit
from lightning_logfix._audit.source import CallSite, calls_of, placed, simple_statements, substituted
from lightning_logfix._model.keys import Key, Location

_START = {"train": "on_train_epoch_start", "val": "on_validation_epoch_start", "test": "on_test_epoch_start"}


class MetricAdvice:
    """For a key and its Metric. `path` is the code after `self.`, and `route` is empty unless it is a submodule."""

    def __init__(self, advice: Advice, key: Key, module: object, path: str, route: list[Step]) -> None:
        self._advice, self._key, self._module, self._route = advice, key, module, route
        self._site = site = advice.site(key)
        owner = site.receiver if site and route else "self"
        self._steps = [Step(f"{owner}.{step.path}", step.module) for step in route]
        self._unit = unit(self._steps).path if route else f"{owner}.{path}"
        self._in_collection = bool(route) and isinstance(unit(route).module, MetricCollection)
        self.code = f"{owner}.{path}" if self._in_collection else self._unit

    @contained_advice
    def log_object(self, is_shared: bool) -> str:
        """In place of its per-batch results."""
        objects = self._advice.objects(self._key)
        fix = objects and objects.from_object(self._unit, self._in_collection, bool(self._route) and not is_shared)
        if objects and not fix and self._in_collection:
            fix = objects.from_member(self._unit, self.code)
        what = f"log a Metric object as {self._key.name!r}, not what `{self.code}` returns for a batch"
        return fix or self._advice.in_words(self._key, f"{what}. Each key, stage and dataloader needs its own")

    @contained_advice
    def reset_each_epoch(self, stage: str) -> str:
        """`stage` updates the Metric."""
        site, key, reset = self._site, self._key, f"{self._unit}.reset()"
        if site is None or site.owner is None:
            return self._advice.in_words(key, f"call `{reset}` in each epoch, and after the sanity check")
        hook = site.methods.get(key.hook)
        ends_its_stage = hook in site.owner.body and not key.per_batch and hooks.stage_of(key.hook) == stage
        if hook and ends_its_stage and not any(isinstance(node, ast.Return) for node in ast.walk(hook)):
            return placed(reset, f"in {key.hook}, at its end")
        return self._in_hook(site, _START[stage], reset)

    @contained_advice
    def reset_before_training(self) -> str | None:
        site = self._site
        return self._in_hook(site, "on_train_start", f"{self.code}.reset()") if site and site.owner else None

    def _in_hook(self, site: CallSite, hook: str, statement: str) -> str:
        if site.receiver != "self" and (existing := site.methods.get(hook)):
            named = [parameter.arg for parameter in existing.args.args][2:3]
            if not named:
                return self._advice.in_words(self._key, f"call `{statement}` in `{hook}`")
            statement = substituted(ast.parse(statement), site.receiver, named[0])
        elif site.receiver != "self":
            statement = substituted(ast.parse(statement), site.receiver, "pl_module")
        home = str(getattr(getattr(type(self._module), hook, None), "__module__", ""))
        inherited = site.receiver != "self" or not home.startswith(("lightning.", "pytorch_lightning."))
        return hooks.in_hook(site, hook, statement, inherited)

    @contained_advice
    def without_reset(self) -> str | None:
        """Takes out the resets that come between the call and the end of its epoch."""
        site, key = self._site, self._key
        if site is None:
            return None
        stage = hooks.stage_of_key(key)
        later = [m for name, m in site.methods.items() if name.endswith("_end") and hooks.stage_of(name) == stage]
        here = self._statements(site.function, ".reset", site.call.lineno)
        resets = here or [found for method in later * key.per_batch for found in self._statements(method, ".reset")]
        return "\n".join(placed("pass", f"in place of line {s.lineno}: Lightning resets it") for s, _ in resets) or None

    @contained_advice
    def with_arguments_swapped(self, stack: Sequence[Location]) -> str:
        """The statement that calls the Metric, with its two arguments exchanged. `stack` is the way to it."""
        site, place, names = self._site, self._key.location, {self.code, self._unit}
        lines = [frame.line for frame in stack if place and frame.file == place.file]
        for line, statement in product(lines, simple_statements(site.tree) if site else ()):
            if statement.lineno <= line <= (statement.end_lineno or 0):
                statement = deepcopy(statement)
                match calls_of(statement, *names, *(f"{name}.update" for name in names)):
                    case [ast.Call(args=[first, second]) as call] if ast.Starred not in (type(first), type(second)):
                        call.args.reverse()
                        return placed(ast.unparse(statement), f"in place of line {statement.lineno}")
        return self._advice.in_words(self._key, f"pass the predictions to `{self.code}` first, and the targets second")

    def call_in_place_of_update(self) -> str | None:
        return self._recalled(".update", "")

    def update_in_place_of_call(self) -> str | None:
        return self._recalled("", ".update")

    @contained_advice
    def _recalled(self, old: str, new: str) -> str | None:
        site, lines = self._site, []
        if site is None:
            return None
        found = self._statements(site.function, old)
        if not found:
            stage = hooks.stage_of_key(self._key)
            methods = (m for name, m in site.methods.items() if hooks.stage_of(name) in (stage, None))
            found = [entry for method in methods for entry in self._statements(method, old)]
        for statement, call in found:
            changed = ast.Call(ast.Name(ast.unparse(call.func).removesuffix(old) + new), call.args, call.keywords)
            lines.append(placed(ast.unparse(changed), f"in place of line {statement.lineno}"))
        return "\n".join(lines) or None

    def _statements(self, scope: ast.AST | None, method: str, after: int = 0) -> list[tuple[ast.stmt, ast.Call]]:
        """Those that only call this method of the Metric, by any of its names."""
        site, names = self._site, {self.code, self._unit}
        if site is None or scope is None:
            return []
        entry = site.entry(self._key.name)
        logged = entry[1] if entry else site.argument("dictionary")
        if logged and id(scope) == id(site.function):
            names.add(ast.unparse(logged))
        calls = calls_of(scope, *(name + method for name in names))
        bare = (node for node in ast.walk(scope) if isinstance(node, ast.Expr) and node.lineno >= after)
        return [(node, node.value) for node in bare if isinstance(node.value, ast.Call) and node.value in calls]

    @contained_advice
    def copy_for_stage(self, stage: str) -> str:
        """A copy for one of the stages that share the Metric, and each line of that stage with the copy."""
        site, shared = self._site, self._shared()
        if site and shared and (home := home_of(site, shared.path)):
            own = "self." + site.unused(f"{stage}_{_stem(shared.path)}", attribute=True)
            either = f"{own} if {hooks.IN_STAGE[stage].format('self')} else {shared.path}"
            lines = []
            for method in site.methods.values():
                stages = self._stages(site, method)
                if stage in stages:
                    lines += _with_other_metric(method, shared.path, own if stages == {stage} else either)
            if lines and all(lines):
                imports, copy = _copy_of(site, shared)
                return "\n".join([*imports, f"{own} = {copy}  # in {home}", *lines])
        return self._advice.in_words(self._key, f"give each stage its own `{self._unit}.clone()`")

    @contained_advice
    def copy_for_each_loader(self, count: int) -> str:
        site, shared, key = self._site, self._shared(), self._key
        stage = hooks.stage_of(key.hook) or "val"
        if site and shared and (home := home_of(site, shared.path)):
            own, lines = "self." + site.unused(f"{stage}_{_stem(shared.path)}_by_loader", attribute=True), []
            for method in site.methods.values():
                if stage in (stages := self._stages(site, method)):
                    index = hooks.parameter_at(site, method, key.hook, "dataloader_idx")
                    changed = _with_other_metric(method, shared.path, f"{own}[{index}]")
                    lines += changed if index and stages == {stage} else [""] * len(changed)
            if lines and all(lines):
                imports, copy = _copy_of(site, shared)
                made = f"{own} = torch.nn.ModuleList({copy} for _ in range({count}))  # in {home}"
                return "\n".join([*imports, *site.importing("torch"), made, *lines])
        return self._advice.in_words(key, f"give each dataloader its own `{self._unit}.clone()`")

    def _shared(self) -> Step | None:
        """The outermost object around the Metric that can be copied without copying a weight."""
        return next((step for step in self._steps if holds_only_metrics(step.module)), None)

    @staticmethod
    def _stages(site: CallSite, method: ast.FunctionDef) -> set[str]:
        """Those in which the method runs. For one that no hook of the class calls, all."""
        if method.name in ("__init__", "setup"):
            return set()
        found = {hooks.stage_of(caller.name) for caller in hooks.callers(site, method)}
        return {stage for stage in found if stage} or set(hooks.IN_STAGE)


def _with_other_metric(method: ast.FunctionDef, old: str, new: str) -> list[str]:
    """A line of a fix for each statement that names the Metric. An empty one where that cannot be written."""

    def names_it(node: ast.AST) -> bool:
        return substituted(node, old, new) != ast.unparse(node)

    def lines(node: ast.AST) -> list[str]:
        is_loop = isinstance(node, ast.For) and names_it(node.iter)
        if isinstance(node, ast.stmt) and (is_loop or not hasattr(node, "body")):
            where = f"in place of line {node.lineno}" + " and its block" * is_loop
            return [placed(substituted(node, old, new), where)] * names_it(node)
        if isinstance(node, ast.expr):  # the head of another block
            return [""] * names_it(node)
        return [line for child in ast.iter_child_nodes(node) for line in lines(child)]

    return lines(method)


def _copy_of(site: CallSite, shared: Step) -> tuple[list[str], str]:
    if isinstance(shared.module, Metric | MetricCollection):
        return [], f"{shared.path}.clone()"
    return site.importing("copy"), f"copy.deepcopy({shared.path})"


def _stem(path: str) -> str:
    return "_".join(re.findall(r"\w+", path)[1:])
