"""What the user's hooks call their parameters, and how a fix adds a line to a hook."""

import ast

from lightning_logfix._audit.advice_values import is_rebound
from lightning_logfix._audit.source import CallSite, parameters, placed
from lightning_logfix._model.keys import Key

STEPS = ("training_step", "validation_step", "test_step")
# The condition under which the Trainer is in a stage, with the module's name left open.
IN_STAGE = {
    "train": "{0}.trainer.training",
    "val": "{0}.trainer.validating or {0}.trainer.sanity_checking",
    "test": "{0}.trainer.testing",
}


def stage_of(hook: str) -> str | None:
    """One of `IN_STAGE`, if the hook's name tells."""
    words = {"training": "train", "train": "train", "validation": "val", "test": "test"}
    first = hook.removeprefix("on_").partition("_")[0]
    return words.get(first) if hook in STEPS or hook.startswith("on_") else None


def stage_of_key(key: Key) -> str | None:
    return "train" if key.training else stage_of(key.hook)


def hook_parameter(function: ast.FunctionDef, role: str, in_callback: bool = False) -> str | None:
    """A per-batch hook's name for its "batch" or its "dataloader_idx"."""
    if function.name not in STEPS and not function.name.endswith(("_batch_start", "_batch_end")):
        return None
    at = 1 + 2 * in_callback + function.name.endswith("_end") + 2 * (role == "dataloader_idx")
    return next(iter(parameters(function)[at:]), None)


def parameter_at(site: CallSite, function: ast.FunctionDef | None, hook: str, role: str) -> str | None:
    """As `hook_parameter`, also in a method to which the hook hands it on unchanged."""
    if function is None:
        return None
    if function.name == hook:
        return hook_parameter(function, role, site.in_callback)
    if hook not in site.methods:
        return role if role in parameters(function) else None
    holders = [(site.methods[hook], hook_parameter(site.methods[hook], role, site.in_callback))]
    for caller, name in holders:
        if caller is function:
            return name
        for call, callee in _method_calls(site, caller):
            given = [*zip(parameters(callee)[1:], call.args, strict=False), *((k.arg, k.value) for k in call.keywords)]
            passed = next((own for own, value in given if isinstance(value, ast.Name) and value.id == name), None)
            if passed and len(holders) < 16 and not is_rebound(caller, ast.Name(name or ""), 0, call.lineno - 1):
                holders.append((callee, passed))
    return None


def _method_calls(site: CallSite, function: ast.FunctionDef) -> list[tuple[ast.Call, ast.FunctionDef]]:
    methods = {f"self.{name}": method for name, method in site.methods.items()}
    calls = (node for node in ast.walk(function) if isinstance(node, ast.Call))
    return [(call, methods[callee]) for call in calls if (callee := ast.unparse(call.func)) in methods]


def callers(site: CallSite, function: ast.FunctionDef | None) -> list[ast.FunctionDef]:
    """The class's methods that are this function, or lead to it."""
    found = [method for method in site.methods.values() if method is function]
    called = {method: [callee for _, callee in _method_calls(site, method)] for method in site.methods.values()}
    for callee in found:
        found += [method for method, callees in called.items() if callee in callees and method not in found]
    return found


def first_line(function: ast.FunctionDef) -> int:
    return function.body[ast.get_docstring(function) is not None and len(function.body) > 1].lineno


def in_hook(site: CallSite, hook: str, statement: str, inherited: bool) -> str:
    """Runs a statement in a hook that has no parameters of its own. `inherited`: a base class may have one."""
    if (existing := site.methods.get(hook)) is not None:
        return placed(statement, f"before line {first_line(existing)}")
    arguments = [] if site.receiver == "self" else ["trainer", "pl_module"]
    body = [f"super().{hook}({', '.join(arguments)})"] * inherited + [statement]
    return "\n    ".join([f"def {hook}({', '.join(['self', *arguments])}):", *body])
