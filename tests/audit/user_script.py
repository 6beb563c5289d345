"""A user's script in a file of its own, to which a printed fix is applied."""

import ast
import itertools
import re
import runpy
import textwrap

import pytest
import torch
from support import L

from lightning_logfix._regression.lab import data

_numbers = itertools.count()


@pytest.fixture(params=["fix", "audit"])
def mode(lab, request):
    """The Trainers of `lab` run in each mode, unless a test names one."""
    trainer = lab.trainer
    lab.trainer = lambda *a, logfix=None, **k: trainer(*a, logfix={"mode": request.param, **(logfix or {})}, **k)
    return request.param


def run(lab, source, folder=".", **names):
    """The script's variables. It is given `lab`, `L`, `torch`, `data` and Lightning's callbacks and loggers."""
    path = lab.folder / folder / f"script_{next(_numbers)}.py"
    path.parent.mkdir(exist_ok=True)
    path.write_text(source)
    given = {**vars(L.callbacks), **vars(L.loggers), "lab": lab, "L": L, "torch": torch, "data": data, **names}
    return runpy.run_path(str(path), {name: value for name, value in given.items() if not name.startswith("__")})


def applied(source, finding):
    tree = ast.parse(source)
    for part in re.split(r"\n(?=\S)", finding.fix):
        if place := re.search(r"# in place of line (\d+)", part):
            lines, index = source.splitlines(), int(place[1]) - 1
            lines[index] = re.match(" *", lines[index])[0] + part
            tree = ast.parse("\n".join(lines))
            continue
        statement = ast.parse(part).body[0]
        call = getattr(statement, "value", None)
        if place := re.search(r"# at the end of the module's (\w+)", part):
            (module,) = [n for n in tree.body if isinstance(n, ast.ClassDef) and "Module" in ast.unparse(n.bases[0])]
            next(node for node in module.body if getattr(node, "name", "") == place[1]).body.append(statement)
        elif isinstance(call.func, ast.Name):
            _set_arguments(tree, call)
        else:
            (old,) = [n for n in ast.walk(tree) if isinstance(n, ast.Expr) and n.lineno == finding.location.line]
            old.value = call
    return ast.unparse(tree)


def _set_arguments(tree, call):
    name = "lab.trainer" if call.func.id == "Trainer" else call.func.id
    (old,) = [node for node in ast.walk(tree) if isinstance(node, ast.Call) and ast.unparse(node.func) == name]
    old.keywords = list({keyword.arg: keyword for keyword in old.keywords + call.keywords}.values())


def indented(code, levels):
    return textwrap.indent(textwrap.dedent(code).strip("\n"), "    " * levels)
