"""Fixes for a plain value: its name and its NaN."""

import ast
import re

from lightning_logfix._audit.advice import Advice, Code, contained_advice, has_code
from lightning_logfix._audit.advice_calls import attribute
from lightning_logfix._audit.advice_hooks import stage_of_key
from lightning_logfix._audit.advice_values import holds_at_call, made_by
from lightning_logfix._model.keys import Key

_STAGE_WORD = re.compile(r"(?<![a-z])(?:training|train|validation|valid|val|eval|test)(?![a-z])", re.IGNORECASE)


@contained_advice
def renamed(advice: Advice, key: Key, other: Key) -> str:
    """`other` keeps the name that both have. If that names the other's stage, this key's takes its place."""
    stage = stage_of_key(key) if key.training != other.training else None
    prefix = f"{stage or key.hook}_"
    swapped = _STAGE_WORD.sub(stage, key.name, count=1) if stage else key.name
    what = f"log {key.name!r} under another name in `{key.hook}`"
    return advice.with_name(key, prefix, other, swapped) or advice.in_words(key, what)


@contained_advice
def without_nonfinite(advice: Advice, key: Key) -> str:
    """The mean of an empty selection has a fix of its own. For any other NaN, the cause is not known."""
    site = advice.site(key)
    made = made_by(site, key.name) if site else None
    if site and made and holds_at_call(site, made):
        match made.value:
            case ast.Call(
                ast.Attribute(ast.Subscript(_, ast.Name() | ast.Compare() | ast.UnaryOp()) as part, "mean"), []
            ):
                fix = advice.with_arguments(key, batch_size=Code(f"{attribute(part, 'numel')}()"))
                if has_code(fix) and site.argument("batch_size") is None:
                    return advice.in_fix_mode(f"# If it is the mean of an empty selection:\n{fix}")
    if not key.per_batch:
        return advice.in_words(key, f"find out why, and log {key.name!r} only where it is defined")
    skip = advice.setting("nonfinite='skip'")
    return f"# Look for the cause. If such batches are expected, this leaves them out:\n{skip}"
