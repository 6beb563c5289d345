"""Typed edits change a file's text, and nothing else in it."""

import pytest

from lightning_logfix._types.edits import AddImport, AppendLine, SetArgument
from lightning_logfix._user_code.calls import SourceFile
from lightning_logfix._user_code.editing import edited, replacements

RMS = "reduce_fx", "'rms'"


def applied(text, make):
    file = SourceFile("f.py", text.splitlines(keepends=True))
    return edited(file, replacements(file, make(file.logging_calls[0].position)))


@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("before", "entry", "after"),
    [
        ('m.log("é", x)  # ü\n', None, "m.log(\"é\", x, reduce_fx='rms')  # ü\n"),
        ('m.log("a", x, reduce_fx="mean")\n', None, "m.log(\"a\", x, reduce_fx='rms')\n"),
        ('m.log(\n\t"a",\n\tx,  # why\n)\n', None, "m.log(\n\t\"a\",\n\tx,  # why\n\treduce_fx='rms',\n)\n"),
        ('m.log("a", x, **k)\n', None, "m.log(\"a\", x, **{**k, 'reduce_fx': 'rms'})\n"),
        (
            'm.log_dict({"a": x, "b": y}, True)\n',
            0,
            'm.log_dict({"b": y}, True)\nm.log("a", x, prog_bar=True, reduce_fx=\'rms\')\n',
        ),
    ],
)
def test_an_argument(before, entry, after, end):
    new = applied(before.replace("\n", end), lambda call: [SetArgument("f.py", call, *RMS, entry)])
    assert new == after.replace("\n", end)


@pytest.mark.parametrize("head", ["", '"""Doc."""\n', "#!/bin/python\nfrom __future__ import annotations\nimport a\n"])
def test_an_import_and_a_last_line(head):
    body = "def f(m):\n  if m:\n    m.log('a', x)"
    new = applied(head + body, lambda call: [AddImport("f.py", "import b"), AppendLine("f.py", call, "m.reset()")] * 2)
    assert new == f"{head}import b\n{body}\n  m.reset()"
