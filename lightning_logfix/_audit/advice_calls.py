"""Rewrites a logging call for one key, and leaves the other keys that it logs as they are."""

import ast
import copy
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from lightning_logfix._audit.source import PARAMETERS, CallSite, expression
from lightning_logfix._audit.watcher import words
from lightning_logfix._capture.location import written_parts
from lightning_logfix._model.keys import Key

STAGE_WORDS = {"train", "training", "fit", "val", "valid", "validate", "validation", "test", "eval", "dev"}
Rewrite = Callable[[ast.expr], str]


class Code(str):
    """An argument that is an expression, such as `len(y)`, which `keys=` cannot set."""

    __repr__ = str.__str__


@dataclass(frozen=True)
class Change:
    """What is to become of a key's call. `name` and `value` make the new code from the old expression."""

    arguments: Mapping[str, object] = field(default_factory=dict)
    name: Rewrite | None = None
    value: Rewrite | None = None
    before: Sequence[str] = ()  # statements that run just before it


def subject(name: str) -> list[str]:
    """The words of a name that say what is measured, not in which stage."""
    return [word for word in words(name) if word not in STAGE_WORDS]


def serves_one_score(site: CallSite, key: Key, siblings: Sequence[Key]) -> bool:
    """The expression for the key's name gives no other name, except for another stage. `siblings` share the line."""
    if (entry := site.entry(key.name)) is None:
        return False
    parts = written_parts(entry[0])
    if len(parts) == 1 or (subject(key.name) and subject(" ".join(parts)) == subject(key.name)):
        return True
    in_hook = site.function is not None and site.function.name == key.hook
    return in_hook and not site.in_loop and all(subject(other.name) == subject(key.name) for other in siblings)


def rewritten(site: CallSite, key: Key, change: Change, alone: bool) -> str | None:
    """The statements that replace the call, if any can. `alone`: the change suits all that its entry logs."""
    entry, literal = site.entry(key.name), site.argument("dictionary")
    if entry and alone and site.method == "log":
        lines = [*change.before, _log(site, *entry, change)]
    elif entry and site.method == "log":
        own = "\n".join([*change.before, _log(site, *entry, change)])
        test = ast.unparse(ast.Compare(entry[0], [ast.Eq()], [ast.Constant(key.name)]))
        lines = [f"if {test}:", _indented(own), "else:", _indented(ast.unparse(site.call))]
    elif literal is None or any(isinstance(given, ast.Starred) for given in site.call.args):
        return None
    elif entry and alone and isinstance(literal, ast.Dict):
        rest = [pair for pair in zip(literal.keys, literal.values, strict=True) if pair[0] is not entry[0]]
        others = ast.unparse(ast.Dict([label for label, _ in rest], [value for _, value in rest]))
        lines = [with_code(site, dictionary=others)] if rest else []
        lines += [*change.before, _log(site, *entry, change)]
    else:
        lines = _split_at_run_time(site, key, literal, change)
    return "\n".join(lines) if site.is_statement or len(lines) == 1 else None


def _split_at_run_time(site: CallSite, key: Key, dictionary: ast.expr, change: Change) -> list[str]:
    lines, values = [], ast.unparse(dictionary)
    if not isinstance(dictionary, ast.Name) or key.metric:  # a collection's `in` ignores its prefix
        whole = f"dict({attribute(dictionary, 'items')}())" if key.metric else values
        values = site.unused("values")
        lines.append(f"{values} = {whole}")
    others = with_code(site, dictionary=f"{{k: v for k, v in {values}.items() if k != {key.name!r}}}")
    own = _log(site, ast.Constant(key.name), expression(f"{values}[{key.name!r}]"), change)
    return [*lines, others, f"if {key.name!r} in {values}:", _indented("\n".join([*change.before, own]))]


def _log(site: CallSite, name: ast.expr, value: ast.expr, change: Change) -> str:
    """A call of `log` with the site's other arguments."""
    call = copy.deepcopy(site.call)
    if site.method == "log_dict":
        assert isinstance(call.func, ast.Attribute)
        by_position = [ast.keyword(*pair) for pair in zip(PARAMETERS["log_dict"], call.args, strict=False)]
        call.keywords = [given for given in (*by_position, *call.keywords) if given.arg != "dictionary"]
        call.func.attr, call.args = "log", [name, value]
    new = {"name": change.name and change.name(name), "value": change.value and change.value(value)}
    new |= {parameter: repr(given) for parameter, given in change.arguments.items()}
    return _set(call, "log", {parameter: code for parameter, code in new.items() if code})


def with_code(site: CallSite, **arguments: str) -> str:
    """The whole call, with this code for these arguments."""
    return _set(copy.deepcopy(site.call), site.method, arguments)


def _set(call: ast.Call, method: str, arguments: Mapping[str, str]) -> str:
    by_position = PARAMETERS[method][: len(call.args)]
    for name, code in arguments.items():
        node = expression(code)
        named = next((given for given in call.keywords if given.arg == name), None)
        unpacked = [given for given in call.keywords if given.arg is None]
        if name in by_position:
            call.args[by_position.index(name)] = node
        elif named:
            named.value = node
        elif unpacked:  # which may hold this argument too, and passing it twice is an error
            merged = ast.Dict([*(None for _ in unpacked), ast.Constant(name)], [*(k.value for k in unpacked), node])
            call.keywords = [*(given for given in call.keywords if given.arg), ast.keyword(None, merged)]
        else:
            call.keywords.append(ast.keyword(name, node))
    return ast.unparse(call)


def attribute(node: ast.expr, name: str) -> str:
    """The code for `node.name`, with brackets where it needs them."""
    return ast.unparse(ast.Attribute(node, name))


def _indented(code: str) -> str:
    return textwrap.indent(code, "    ")
