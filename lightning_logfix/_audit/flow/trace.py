"""Walks through a hook and the user's functions that it calls, and notes each call and assignment."""

import ast
import inspect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import FunctionType
from typing import NamedTuple

from torch.nn import Module
from torchmetrics import Metric

from lightning_logfix._audit.flow import expressions as ex
from lightning_logfix._audit.flow.expressions import BATCH, MISSING
from lightning_logfix._audit.flow.functions import definition_of, global_of, method_of, own_function
from lightning_logfix._audit.source import is_installed
from lightning_logfix._model.keys import Key, Location

Names = dict[str, ast.expr]
_MAX_CALLS, _MAX_DEPTH = 100, 5
_STEPS = {"training": "training_step", "test": "test_step"}
_CHANGES = ("append", "extend", "update", "insert")


@dataclass(eq=False)
class Place:
    """A statement of the user's, and what the local names hold before and after it."""

    function: FunctionType
    statement: ast.stmt
    before: Names
    in_loop: bool
    caller: "Place | None"
    after: Names = field(default_factory=dict)

    @property
    def location(self) -> Location:
        return Location(f"{self.function.__code__.co_filename}:{self.statement.lineno}")

    @property
    def in_hook(self) -> "Place":
        """The statement of the hook itself that leads here."""
        return self if self.caller is None else self.caller.in_hook


class Call(NamedTuple):
    """One call, with its names replaced, and as the user wrote it."""

    node: ast.Call
    written: ast.Call
    place: Place

    def is_at(self, location: Location | None) -> bool:
        lines = range(self.written.lineno, (self.written.end_lineno or 0) + 1)
        return location is not None and location.file == self.place.location.file and location.line in lines


class Assignment(NamedTuple):
    """An attribute or an entry is set. For `+=` the value is the sum."""

    target: ast.expr
    value: ast.expr
    place: Place


class Logged(NamedTuple):
    """The value that a call logs under one name."""

    value: ast.expr
    call: Call
    is_spelled_out: bool


class Trace:
    """What some hooks of a module do. It is empty where their source is not to be had."""

    def __init__(self, module: object, hooks: Iterable[str]) -> None:
        self.module, self._self = module, ex.known("self", module)
        self.calls: list[Call] = []
        self.assignments: list[Assignment] = []
        self._followed = 0
        self._running: list[FunctionType] = []
        outputs = ex.made_from(BATCH)
        for hook in hooks:
            if (function := method_of(type(module).__mro__, hook)) is not None:
                is_step = hook.endswith("_step")
                given = [BATCH] if is_step else [outputs, BATCH] if hook.endswith("batch_end") else []
                result = self._enter(function, [self._self, *given], [], None)
                outputs = result if is_step and result is not None else outputs

    @classmethod
    def of_batches(cls, module: object, stage: str) -> "Trace":
        step = _STEPS.get(stage, "validation_step")
        return cls(module, [step, f"on_{step.partition('_')[0].removesuffix('ing')}_batch_end"])

    def logged(self, key: Key) -> Logged | None:
        """The one call that logs a key, told by its name and its line."""
        found = [logged for call in self.calls for logged in _logged_by(call, key.name)]
        there = [logged for logged in found if logged.call.is_at(key.location)]
        # A computed name could be any key's.
        found = there or [logged for logged in found if logged.is_spelled_out]
        return found[0] if len(found) == 1 else None

    def _enter(
        self, function: FunctionType, args: list[ast.expr], keywords: list[ast.keyword], caller: Place | None
    ) -> ast.expr | None:
        """What the function returns, or None if it is not followed."""
        is_spent = self._followed >= _MAX_CALLS or len(self._running) > _MAX_DEPTH or function in self._running
        if is_spent or (definition := definition_of(function)) is None:
            return None
        self._followed += 1
        self._running.append(function)
        if caller is None:  # Lightning passes the other arguments of a hook, so their defaults do not hold
            keywords = [ast.keyword(None, ex.made_from())]
        frame = _Frame(self, function, _bound(definition.args, args, keywords), caller)
        if isinstance(definition, ast.Lambda):
            frame.run([ast.copy_location(ast.Return(definition.body), definition)])
        else:
            frame.run(definition.body)
        self._running.pop()
        return ex.either(frame.results)

    def result_of(self, call: ast.Call, place: Place) -> ast.expr:
        """What a function of the user's returns. Any other call stands for itself."""
        func, target = call.func, ex.held(call.func)
        owner, function = None, own_function(target)
        if isinstance(target, Module):
            owner, function = func, None if isinstance(target, Metric) else method_of(type(target).__mro__, "forward")
        elif isinstance(func, ast.Attribute) and ex.called(func.value) == "super":
            owner = next(iter(place.before.values()), self._self)
            bases = type(ex.held(owner)).__mro__
            name = place.function.__name__
            after = [i + 1 for i, base in enumerate(bases) if method_of([base], name) is place.function]
            function = method_of(bases[after[0] :], func.attr) if after else None
        elif isinstance(func, ast.Attribute) and not inspect.ismodule(instance := ex.held(func.value)):
            function = None if isinstance(instance, Metric) else method_of(type(instance).__mro__, func.attr)
            owner = None if isinstance(target, staticmethod) else func.value
        if function is None or function.__name__ in ("log", "log_dict"):
            return call
        if owner is not self._self and is_installed(Location(f"{function.__code__.co_filename}:0")):
            return call
        result = self._enter(function, [owner, *call.args] if owner else call.args, call.keywords, place)
        if isinstance(result, ast.Call | ast.BinOp | ast.BoolOp):
            vars(result).setdefault("calls", []).append(call)
        return call if result is None else result


def calls_behind(node: ast.expr) -> list[ast.Call]:
    """The calls of the user's own functions that returned this value."""
    return vars(node).get("calls", [])


class _Frame:
    """One function, while it is walked through. Each loop counts once, and both branches of an `if` do."""

    def __init__(self, trace: Trace, function: FunctionType, names: Names, caller: Place | None) -> None:
        self._trace, self._function, self._names, self._caller = trace, function, names, caller
        self._loops = int(caller is not None and caller.in_loop)
        self.results: list[ast.expr] = []

    def run(self, statements: list[ast.stmt]) -> bool:
        """False if the function does not go on after them."""
        for statement in statements:
            place = self._place = Place(self._function, statement, self._names, self._loops > 0, self._caller)
            goes_on = self._run(statement)
            place.after = self._names
            if not goes_on:
                return False
        return True

    def _run(self, statement: ast.stmt) -> bool:
        match statement:
            case ast.Assign(targets, value):
                result = self._value(value)
                for target in targets:
                    self._assign(target, result)
            case ast.AnnAssign(target, _, value) if value is not None:
                self._assign(target, self._value(value))
            case ast.AugAssign(target, operator, value):
                self._assign(target, ast.BinOp(self._value(target), operator, self._value(value)))
            case ast.Expr(value):
                self._note_change(value, self._value(value))
            case ast.Return(value):
                self.results += [self._value(value)] if value else []
                return False
            case ast.Raise():
                return False
            case ast.If(test, body, orelse):
                outcome = _outcome(self._value(test))
                return self._run_either([body, orelse] if outcome is None else [body if outcome else orelse])
            case ast.For(target, source, body):
                for element in _elements(self._value(source)):
                    self._assign(target, element)
                    self._run_loop(body)
            case ast.While(_, body):
                self._run_loop(body)
            case ast.With(_, body):
                return self.run(body)
            case ast.Try(body, handlers, orelse, final):
                return self._run_either([body + orelse, *(handler.body for handler in handlers)]) and self.run(final)
            case ast.Match(_, cases):
                return self._run_either([[], *(case.body for case in cases)])
        return True

    def _run_loop(self, body: list[ast.stmt]) -> None:
        self._loops += 1
        self._run_either([body, []])
        self._loops -= 1

    def _run_either(self, branches: list[list[ast.stmt]]) -> bool:
        start, ends = self._names, []
        for branch in branches:
            self._names = start
            if self.run(branch):
                ends.append(self._names)
        self._names = {name: ex.either([end[name] for end in ends if name in end]) for end in ends for name in end}
        return bool(ends)

    def _assign(self, target: ast.expr, value: ast.expr) -> None:
        if isinstance(target, ast.Name):
            self._names = {**self._names, target.id: value}  # a new dict, as places keep the old one
        elif isinstance(target, ast.Tuple | ast.List):
            is_starred = False
            for i, part in enumerate(target.elts):
                is_starred |= isinstance(part, ast.Starred)
                self._assign(part, ex.made_from(value) if is_starred else ex.entry(value, ast.Constant(i)))
        elif isinstance(target, ast.Starred):
            self._assign(target.value, value)
        else:
            self._trace.assignments.append(Assignment(self._value(target), value, self._place))
            if isinstance(target, ast.Subscript) and isinstance(target.value, ast.Name):
                old, index = self._value(target.value), self._value(target.slice)
                if isinstance(old, ast.Dict):
                    self._assign(target.value, ast.Dict([*old.keys, index], [*old.values, value]))
                elif _is_literal(value) and ex.uses_batch(index) and not isinstance(index, ast.Slice | ast.Tuple):
                    self._assign(target.value, ex.filled("y.masked_fill(mask, n)", y=old, mask=index, n=value))
                elif old is not BATCH and ex.held(old) is MISSING:
                    self._assign(target.value, ex.made_from(old, value))

    def _note_change(self, written: ast.expr, call: ast.expr) -> None:
        """A statement such as `labels.masked_fill_(...)` leaves another value under the name."""
        match written:
            case ast.Call(ast.Attribute(ast.Name() as name, method)) if method.endswith("_") or method in _CHANGES:
                old = self._value(name)
                if method == "masked_fill_" and isinstance(call, ast.Call):
                    self._assign(
                        name, ast.Call(ast.Attribute(old, "masked_fill", ast.Load()), call.args, call.keywords)
                    )
                elif isinstance(old, ast.List | ast.Dict) or (ex.uses_batch(old) and old is not BATCH):
                    self._assign(name, ex.made_from(old, call))

    def _value(self, node: ast.expr) -> ast.expr:
        match node:
            case ast.Name(name):
                return self._names.get(name) or ex.known(name, global_of(self._function, name))
            case ast.Subscript(container, index):
                return ex.entry(self._value(container), self._value(index))
            case ast.IfExp(test, body, orelse):
                outcome = _outcome(self._value(test))
                options = [body, orelse] if outcome is None else [body if outcome else orelse]
                return ex.either(list(map(self._value, options)))
            case ast.NamedExpr(target, value):
                self._assign(target, result := self._value(value))
                return result
            case ast.ListComp() | ast.GeneratorExp() | ast.SetComp() | ast.DictComp():
                return self._comprehension(node)
            case ast.Lambda():
                return ex.made_from()
            case ast.Call():
                call = ex.rebuilt(node, self._value)
                self._trace.calls.append(Call(call, node, self._place))
                if ex.called(call) == "dict" and not call.args and all(given.arg for given in call.keywords):
                    return ast.Dict([ast.Constant(k.arg) for k in call.keywords], [k.value for k in call.keywords])
                return self._trace.result_of(call, self._place)
        return ex.rebuilt(node, self._value)

    def _comprehension(self, node: ast.ListComp | ast.GeneratorExp | ast.SetComp | ast.DictComp) -> ast.expr:
        outside = self._names
        for loop in node.generators:
            self._assign(loop.target, _each(self._value(loop.iter)))
        if isinstance(node, ast.DictComp):
            result: ast.expr = ast.Dict([self._value(node.key)], [self._value(node.value)])
        else:
            result = ex.made_from(self._value(node.elt))
        self._names = outside
        return result


def _elements(source: ast.expr) -> list[ast.expr]:
    """Each entry of a small dict that is written out, as its values are of different kinds. Else one for all."""
    match source:
        case ast.Call(ast.Attribute(ast.Dict(keys, values), "items")) if 0 < len(keys) <= 16:
            return [
                ast.Tuple([key or ex.made_from(), value], ast.Load()) for key, value in zip(keys, values, strict=True)
            ]
    return [_each(source)]


def _each(source: ast.expr) -> ast.expr:
    """One element of what a loop goes through."""
    some = ex.made_from()
    if isinstance(source, ast.Call) and (operands := ex.operands(source)):
        if ex.called(source) in ("items", "values"):
            value = ex.entry(operands[0], some)
            return value if ex.called(source) == "values" else ast.Tuple([some, value], ast.Load())
        if ex.called(source) in ("enumerate", "zip"):
            counted = [some, _each(operands[0])] if ex.called(source) == "enumerate" else list(map(_each, operands))
            return ast.Tuple(counted, ast.Load())
    return ex.entry(source, some)


def _outcome(test: ast.expr) -> bool | None:
    """For a test such as `stage == "train"` in a function that several hooks share."""
    match test:
        case ast.Constant(value):
            return bool(value)
        case ast.Compare(ast.Constant(a), [ast.Eq() | ast.Is() | ast.NotEq() | ast.IsNot() as op], [ast.Constant(b)]):
            return (a == b) == isinstance(op, ast.Eq | ast.Is)
        case ast.Compare(left, [ast.Is() | ast.IsNot() as op], [ast.Constant(None)]) if ex.batch_path(left):
            return isinstance(op, ast.IsNot)
    return None


def _bound(parameters: ast.arguments, args: list[ast.expr], keywords: list[ast.keyword]) -> Names:
    positional = [parameter.arg for parameter in (*parameters.posonlyargs, *parameters.args)]
    others = [p.arg for p in (*parameters.kwonlyargs, parameters.vararg, parameters.kwarg) if p is not None]
    spread = [arg for arg in args if isinstance(arg, ast.Starred)] + [k.value for k in keywords if k.arg is None]
    names = {name: ex.made_from(*spread) for name in positional + others}
    defaults = [
        *zip(positional[::-1], parameters.defaults[::-1], strict=False),
        *zip(others, parameters.kw_defaults, strict=False),
    ]
    if not spread:
        names |= {name: default for name, default in defaults if default and _is_literal(default)}
    for index, arg in enumerate(args):
        if isinstance(arg, ast.Starred):
            return names | {name: ex.entry(arg.value, ast.Constant(i)) for i, name in enumerate(positional[index:])}
        if index < len(positional):
            names[positional[index]] = arg
    for given in keywords:
        if given.arg is None:
            names |= {name: ex.entry(given.value, ast.Constant(name)) for name in positional[len(args) :]}
    return names | {given.arg: given.value for given in keywords if given.arg in names}


def _is_literal(node: ast.expr) -> bool:
    return isinstance(node.operand if isinstance(node, ast.UnaryOp) else node, ast.Constant)


def _logged_by(call: Call, name: str) -> Iterator[Logged]:
    node, method = call.node, ex.called(call.node)
    given = [*node.args, *filter(None, (ex.keyword(node, word) for word in ("dictionary", "name", "value")))]
    if not (isinstance(node.func, ast.Attribute) and isinstance(ex.held(node.func.value), Module)):
        return
    if method == "log" and len(given) > 1 and ex.may_be_text(given[0], name):
        yield Logged(given[1], call, isinstance(given[0], ast.Constant))
    elif method == "log_dict" and given and isinstance(given[0], ast.Dict):
        pairs = zip(given[0].keys, given[0].values, strict=True)
        fitting = [(text, value) for text, value in pairs if text and ex.may_be_text(text, name)]
        yield from (Logged(value, call, isinstance(text, ast.Constant)) for text, value in fitting)
