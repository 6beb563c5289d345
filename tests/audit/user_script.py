"""A user's script in a file of its own, to which a printed fix is applied."""

import ast
import itertools
import runpy
import textwrap

import pytest
import torch
from applying import Script
from support import L

from lightning_logfix._known_faults.lab import data
from lightning_logfix._types.edits import SetOption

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
    """The source with the fix. Unlike `Script`, this writes the arguments to set into the source, too."""
    tree = ast.parse(Script(source).fixed([finding])[0].source)
    for edit in finding.edits:
        if isinstance(edit, SetOption) and edit.parameter != "callbacks":  # a test chooses the mode itself
            _set_arguments(tree, ast.parse(f"{edit.owner}({edit.parameter}={edit.code})").body[0].value)
    return ast.unparse(tree)


def _set_arguments(tree, call):
    name = "lab.trainer" if call.func.id == "Trainer" else call.func.id
    (old,) = [node for node in ast.walk(tree) if isinstance(node, ast.Call) and ast.unparse(node.func) == name]
    old.keywords = list({keyword.arg: keyword for keyword in old.keywords + call.keywords}.values())


def indented(code, levels):
    return textwrap.indent(textwrap.dedent(code).strip("\n"), "    " * levels)
