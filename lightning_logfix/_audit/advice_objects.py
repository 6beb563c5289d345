"""Fixes that log a Metric object in place of a score that was computed for each batch."""

import ast
import re
from collections.abc import Sequence
from typing import NamedTuple

from lightning_logfix._audit import advice_hooks as hooks
from lightning_logfix._audit.advice_calls import (
    Change,
    Code,
    attribute,
    rewritten,
    serves_one_score,
    subject,
    with_code,
)
from lightning_logfix._audit.advice_values import Made, holds_at_call, made_by, uses_locals
from lightning_logfix._audit.source import CallSite, calls_of, expression, placed, simple_statements
from lightning_logfix._capture.location import written_parts
from lightning_logfix._model.keys import Key


class _Holder(NamedTuple):
    """The code for the Metric at the call, and what makes it."""

    code: str
    made_in: list[str]  # lines for `__init__`
    before: Sequence[str] = ()  # or lines at the call
    metric_attribute: str | None = None


class ObjectLogging:
    """For one key, whose call is at `site`. `siblings` are all keys from that line."""

    def __init__(self, site: CallSite, key: Key, siblings: Sequence[Key], module: object) -> None:
        self._site, self._key, self._siblings, self._module = site, key, siblings, module
        self._made = made = made_by(site, key.name)
        entry = site.entry(key.name)
        self._label = entry[0] if entry else None
        # Whatever a call logs from one expression is the same score, so one change serves all those keys.
        self._alone = bool(entry and made and not made.picked) or serves_one_score(site, key, siblings)
        self._one_score = not self._alone or serves_one_score(site, key, siblings)
        self._keys = [k for k in siblings if k.name == key.name or (self._alone and self._varies)]

    @property
    def _varies(self) -> bool:
        return len(written_parts(self._label)) > 1

    @property
    def callee(self) -> str | None:
        """The code of what was called to get the value."""
        made = self._made
        return ast.unparse(made.value.func) if made and isinstance(made.value, ast.Call) else None

    def from_object(self, path: str, is_collection: bool, reusable: bool) -> str | None:
        """For a value from a Metric or collection at `path`. `reusable`: it is the module's, and this stage's alone."""
        site, made = self._site, self._made
        call = made.value if made and isinstance(made.value, ast.Call) else None
        if made is None or call is None:
            return None
        computed = isinstance(call.func, ast.Attribute) and call.func.attr == "compute"
        source = call.func.value if isinstance(call.func, ast.Attribute) and computed else call.func
        code = ast.unparse(source)
        whole = site.method == "log_dict" and self._label is None and not made.picked
        if whole and not is_collection:
            return None
        is_reset = bool(calls_of(site.tree, f"{path}.reset", f"{code}.reset"))
        # In the logging call, the Metric's own call would be lost with the old value.
        kept = [] if computed or made.statement else [self._update(source, _data(call))]
        # Another stage may not have run yet, so the source has a say in who else feeds the Metric.
        feeders = calls_of((site.owner if code == path else made.function) or site.tree, code, f"{code}.update")
        reusable = reusable and len(feeders) <= 1 and not (code == path and self._is_shared())
        if reusable and not is_reset and made.scale == "{}" and (holds_at_call(site, made) or code == path):
            return self._logging(_Holder(code, []), kept, whole)
        feeding = calls_of(made.function or ast.Module([], []), code, f"{code}.update") if computed else [call]
        if len(feeding) != 1 or (whole and made.scale != "{}"):
            return None
        if computed:
            statement = next(s for s in simple_statements(made.function or site.tree) if feeding[0] in ast.walk(s))
            made = made._replace(value=feeding[0], statement=statement)
        is_read = bool(calls_of(site.tree, f"{path}.compute", f"{code}.compute"))
        constructor = made.scale.format(f"{attribute(source, 'clone')}()")
        # A clone has the original's data, unless it is made before any is there.
        is_local = uses_locals(made.function, source) or home_of(site, code) is None
        return self._with_new(made, constructor, _data(feeding[0]), is_local, code, kept * is_read, whole)

    def from_member(self, collection: str, member: str) -> str | None:
        """For an entry of what a collection has returned, however that came to the call."""
        site, function = self._site, self._site.function
        calls = calls_of(function, collection) if function else []
        if function is None or len(calls) != 1 or calls[0].keywords:  # a collection deals keywords out to its members
            return None
        statement = next((s for s in simple_statements(function) if calls[0] in ast.walk(s)), None)
        statement = statement or next(
            (s for s in site.parents if isinstance(s, ast.For) and calls[0] in ast.walk(s.iter)), None
        )
        if statement is None or statement.lineno > site.call.lineno:
            return None
        self._alone, self._one_score = serves_one_score(site, self._key, self._siblings), True
        self._keys = [other for other in self._keys if self._alone or other.name == self._key.name]
        made, is_local = Made(calls[0], function, statement), home_of(site, collection) is None
        return self._with_new(made, f"{member}.clone()", _data(calls[0]), is_local, member)

    def _with_new(
        self,
        made: Made,
        constructor: str,
        data: str,
        is_local: bool,
        original: str,
        kept: Sequence[str] = (),
        whole: bool = False,
    ) -> str | None:
        site, key = self._site, self._key
        at_call = holds_at_call(site, made)
        holder = None if is_local else self._in_init(constructor, original, whole)
        if holder is None and at_call and not whole:
            holder = self._on_first_use(constructor)
        if holder is None:
            return None
        update = self._update(expression(holder.code), data)
        if at_call:
            return self._logging(holder, [*kept, *holder.before, update], whole)
        if made.statement is None or (made.function is not site.function and not holder.code[5:].isidentifier()):
            return None
        if made.function is not site.function:  # a step that other stages may use too
            stage = hooks.stage_of_key(key) or "val"
            update = f"if {hooks.IN_STAGE[stage].format('self')}:\n    {update}"
        earlier = [placed(line, f"before line {made.statement.lineno}") for line in (*holder.before, update)]
        return self._logging(holder._replace(made_in=holder.made_in + earlier), [], whole)

    def _update(self, metric: ast.expr, data: str) -> str:
        """Only a call of the Metric itself gives it a step value."""
        return f"{attribute(metric, 'update').removesuffix('.update' * self._key.on_step)}({data})"

    def _logging(self, holder: _Holder, before: list[str], whole: bool) -> str | None:
        site = self._site
        if whole:
            fix = "\n".join([*before, with_code(site, dictionary=holder.code)]) if site.is_statement else None
        else:
            arguments = {"metric_attribute": Code(holder.metric_attribute)} if holder.metric_attribute else {}
            fix = rewritten(site, self._key, Change(arguments, None, lambda _: holder.code, before), self._alone)
        return fix and "\n".join([*holder.made_in, fix])

    def _in_init(self, constructor: str, original: str, whole: bool) -> _Holder | None:
        """Attributes of the module, where the stage or the dataloader's index is enough to pick one."""
        site, key = self._site, self._key
        home = home_of(site, original)
        if site.receiver != "self" or site.owner is None or not (self._one_score or whole):
            return None
        loaders = [other.loader for other in self._keys if other.loader is not None]
        if not self._is_shared():
            prefix = f"{hooks.stage_of(key.hook) or 'train'}_" * (whole or subject(key.name) == [key.name])
            name = self._attribute(prefix + (_last_name(original) if whole else key.name))
            if not loaders:
                return _Holder(name, [f"{name} = {constructor}  # in {home}"])
            if index := hooks.parameter_at(site, site.function, key.hook, "dataloader_idx"):
                several = f"torch.nn.ModuleList({constructor} for _ in range({max(loaders) + 1}))"
                return _Holder(f"{name}s[{index}]", [*site.importing("torch"), f"{name}s = {several}  # in {home}"])
        elif not loaders:
            # A validation and a test never overlap, and Lightning resets the Metric after each.
            stem = _last_name(original) if whole else "_".join(subject(key.name))
            train, other = (self._attribute(f"{stage}_{stem}") for stage in ("train", "eval"))
            variable = site.unused("metric")
            choice = f"{variable} = {train} if {hooks.IN_STAGE['train'].format('self')} else {other}"
            return _Holder(variable, [f"{name} = {constructor}  # in {home}" for name in (train, other)], [choice])
        return None

    def _on_first_use(self, constructor: str) -> _Holder | None:
        """For a callback, for names that a loop makes, and for arguments that only the step knows."""
        site, key, module = self._site, self._key, self._site.receiver
        parts = [ast.unparse(self._label) if self._label and self._alone else repr(key.name)]
        if self._is_shared():
            parts.append(hooks.IN_STAGE["train"].format(module))
        if any(other.loader is not None for other in self._keys):
            if (index := hooks.parameter_at(site, site.function, key.hook, "dataloader_idx")) is None:
                return None
            parts.append(index)
        slot, metric = site.unused("attribute"), site.unused("metric")
        if parts == [repr(key.name)]:
            name = repr(self._attribute(key.name).removeprefix("self."))
        else:
            name = f"'{'_'.join(['metric', *['{}'] * len(parts)])}'.format({', '.join(parts)}).replace('.', '_')"
        # After a training batch it holds tensors of the graph, which cannot be copied.
        constructor = constructor.replace(".clone()", "._apply(lambda tensor: tensor.detach()).clone()")
        new = attribute(expression(constructor), "to")
        lines = [f"{slot} = {name}", f"if not hasattr({module}, {slot}):"]
        lines.append(f"    {module}.add_module({slot}, {new}({module}.device))")
        lines.append(f"    getattr({module}, {slot}).reset()")
        return _Holder(metric, [], [*lines, f"{metric} = getattr({module}, {slot})"], slot)

    def _is_shared(self) -> bool:
        """Training and evaluation both come to the call, or may yet."""
        function = self._site.function
        in_helper = function is None or function.name != self._key.hook
        return len({key.training for key in self._keys}) > 1 or (self._alone and self._varies and in_helper)

    def _attribute(self, name: str) -> str:
        stem = re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")
        stem = f"{stem}_metric" if stem[:1].isalpha() else f"metric_{stem}"
        while hasattr(self._module, stem):
            stem += "_"
        return f"self.{self._site.unused(stem, attribute=True)}"


def home_of(site: CallSite, code: str) -> str | None:
    """The method that makes the attribute which this code starts with, if that is `__init__` or `setup`."""
    first = re.match(r"self\.(\w+)", code)
    for name in ("setup", "__init__"):
        nodes = ast.walk(site.methods[name]) if first and name in site.methods else ()
        stored = (n.attr for n in nodes if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store))
        if first and first[1] in stored:
            return name if (site.owner and site.methods[name] in site.owner.body) or name == "__init__" else None
    return None


def _last_name(code: str) -> str:
    return next(reversed(re.findall(r"\w+", code)), "")


def _data(call: ast.Call) -> str:
    return ", ".join(ast.unparse(argument) for argument in (*call.args, *call.keywords))
