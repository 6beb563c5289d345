"""Tells what kind of number an expression gives: a mean over samples, a mean over tokens, or a score."""

import ast
from enum import IntEnum
from functools import cache
from typing import NamedTuple

from torch.nn import CrossEntropyLoss, Module, NLLLoss

from lightning_logfix._audit.flow import expressions as ex
from lightning_logfix._audit.flow.trace import calls_behind
from lightning_logfix._audit.watcher import words
from lightning_logfix._metrics.state import modules

_SAME_NUMBER = {"item", "detach", "cpu", "numpy", "float", "double", "clone", "to", "tensor", "as_tensor", "squeeze"}
_SAME_NUMBER |= {"contiguous", "type_as", "long", "bool"}
_SAME_ELEMENTS = _SAME_NUMBER | {"view", "reshape", "flatten", "unsqueeze"}
_LOSSES = {"loss", "entropy", "nll", "mse", "mae", "bce", "ce", "accuracy", "acc", "error", "err", "elbo", "kl"}
_NO_MEANS = {"sum", "max", "min", "amax", "amin", "norm", "std", "var", "median", "quantile", "sqrt", "exp", "log"}
_NO_MEANS |= {"len", "size", "numel", "nonzero", "argmax", "int", "compute", "pow", "abs"}
_NOT_OF_SAMPLES = {"lr", "norm", "grad", "grads", "gradient", "time", "duration", "elapsed", "latency", "sec", "ms"}
_NOT_OF_SAMPLES |= {"seconds", "throughput", "speed", "mem", "memory", "size", "count", "num", "max", "min", "batch"}
RANKING = "a score of how samples rank"
_SCORES = {
    **dict.fromkeys(("auroc", "auc", "rocauc", "auprc", "prauc", "ap", "map", "eer", "concordance"), RANKING),
    **dict.fromkeys(("pearson", "pearsonr", "spearman", "spearmanr", "kendall", "kendalltau", "corrcoef"), RANKING),
    **dict.fromkeys(("f1", "fbeta", "fscore", "precision", "recall", "specificity", "jaccard"), "a ratio of counts"),
    **dict.fromkeys(("mcc", "matthews", "kappa", "balanced"), "a ratio of counts"),
    **dict.fromkeys(("rmse", "rmsle", "root", "sqrt"), "a root of a mean"),
    **dict.fromkeys(("perplexity", "ppl", "exp"), "an exponential of a mean"),
    **dict.fromkeys(("r2", "median", "quantile", "percentile", "fid", "bleu"), "a score of all the samples together"),
}


class Kind(IntEnum):
    """What a batch's value is. A sum of two has the higher kind."""

    NOT_OF_THE_BATCH = 0
    MEAN = 1
    UNKNOWN = 2
    NO_MEAN = 3


class Tokens(NamedTuple):
    """The value is a mean over `number` entries of a tensor of the batch."""

    number: ast.expr
    is_sure: bool = True
    is_selection: bool = True  # the source leaves entries out, so the number of samples cannot stand in for it


def bare(node: ast.expr, wrappers: set[str] = _SAME_NUMBER) -> ast.expr:
    """Without the likes of `.item()` and `float()`."""
    match node:
        case ast.Call() if ex.called(node) in wrappers and ex.operands(node):
            return bare(ex.operands(node)[0], wrappers)
        case ast.BinOp(inner, ast.Mult(), ast.Constant(1)):  # a meter's `value * n`, with the default
            return bare(inner, wrappers)
    return node


def named_like_a_loss(name: str) -> bool:
    parts = set(words(name))
    return bool(parts & _LOSSES) and not (score_named(name) or named_like_no_mean(name))


def named_like_no_mean(name: str) -> bool:
    parts = set(words(name))
    return bool(parts & _NOT_OF_SAMPLES) and "loss" not in parts


def score_named(name: str) -> str | None:
    parts = words(name)
    if "average" in parts and "precision" in parts:
        return RANKING
    return None if "loss" in parts else next((_SCORES[part] for part in parts if part in _SCORES), None)


def kind_of(value: ast.expr) -> Kind:
    @cache  # parts are shared
    def kind(node: ast.expr) -> Kind:
        if not ex.uses_batch(node := bare(node)):
            return Kind.NOT_OF_THE_BATCH
        match node:
            case ast.BoolOp(_, options):
                return max(map(kind, options))
            case ast.UnaryOp(_, operand):
                return kind(operand)
            case ast.BinOp(left, ast.Add() | ast.Sub(), right):
                return max(kind(left), kind(right))
            case ast.BinOp(left, ast.Mult() | ast.Div(), right) if not ex.uses_batch(right):
                return kind(left)
            case ast.BinOp(left, ast.Mult(), right) if not ex.uses_batch(left):
                return kind(right)
            case ast.BinOp(left, ast.Div(), right) if _is_length(right):
                return Kind.MEAN if ex.called(bare(left)) == "sum" or _reduction(bare(left)) == "sum" else Kind.NO_MEAN
            case ast.BinOp() | ast.Compare():
                return Kind.NO_MEAN
            case ast.Call():
                return _kind_of_call(node)
        return Kind.NO_MEAN if _is_length(node) else Kind.UNKNOWN

    if any(ex.called(part) == "grad" for part in ex.parts(value)):  # a gradient's size, or a loss with a penalty
        return max(kind(value), Kind.UNKNOWN)
    tokens = tokens_of(value)
    return Kind.MEAN if tokens and tokens.is_sure and ex.uses_batch(value) else kind(value)


def _kind_of_call(call: ast.Call) -> Kind:
    name, reduction = ex.called(call), _reduction(call)
    if name in ("mean", "nanmean"):
        return Kind.NO_MEAN if any(map(_pools_samples, ex.operands(call)[:1])) else Kind.MEAN
    if name in _NO_MEANS or score_named(name) or reduction in ("sum", "none"):
        return Kind.NO_MEAN
    target = ex.held(call.func)
    is_torch = str(getattr(target, "__module__", "")).startswith(("torch.", "torchmetrics.", "sklearn."))
    if is_torch and set(words(name)) & _LOSSES:
        by_class = "macro" if name.startswith(("multiclass_", "multilabel_")) else None
        if _setting(call, "average", by_class) not in (None, "micro") or _setting(call, "squared", True) is False:
            return Kind.NO_MEAN
        # With weights for the classes, the mean is over those weights.
        is_weighted = ex.keyword(call, "weight") is not None or getattr(target, "weight", None) is not None
        return Kind.UNKNOWN if is_weighted else Kind.MEAN
    return Kind.UNKNOWN


def _reduction(node: ast.expr) -> object:
    return _setting(node, "reduction") if isinstance(node, ast.Call) else None


def _setting(call: ast.Call, name: str, default: object = None) -> object:
    """A function's keyword argument, or a layer's attribute. MISSING if it is passed, but not known."""
    if (given := ex.keyword(call, name)) is not None:
        return ex.held(given)
    own = ex.attribute_of(ex.held(call.func), name)
    return default if own is ex.MISSING else own


def _pools_samples(node: ast.expr, depth: int = 0) -> bool:
    """Its entries are not the samples': there is one per class, for instance, each from the whole batch."""
    match node := bare(node):
        case ast.BinOp(left, _, right) if depth < 4:
            return _pools_samples(left, depth + 1) or (not ex.uses_batch(left) and _pools_samples(right, depth + 1))
        case ast.Call() if ex.called(node) in ("sum", "std", "var", "max", "min", "norm"):
            axis = ex.keyword(node, "dim") or ex.keyword(node, "axis") or next(iter(ex.operands(node)[1:]), None)
            axes = axis.elts if isinstance(axis, ast.Tuple | ast.List) else [axis]
            return any(axis is None or (isinstance(axis, ast.Constant) and axis.value == 0) for axis in axes)
    return False


def is_mean(value: ast.expr) -> bool:
    """Going by its last operation alone."""
    value = bare(value)
    if isinstance(value, ast.BinOp) and isinstance(value.op, ast.Div):
        return ex.called(bare(value.left)) == "sum" or _is_length(value.right)
    return ex.called(value) in ("mean", "nanmean", "fmean", "average")


def _is_length(node: ast.expr) -> bool:
    node = bare(node)
    is_shape = isinstance(node, ast.Subscript) and getattr(node.value, "attr", "") == "shape"
    return is_shape or ex.called(node) in ("len", "size", "numel")


def tokens_of(value: ast.expr) -> Tokens | None:
    """The count that a mean divides by, where the source shows it. The batch must then confirm that it has tokens."""
    match node := bare(value):
        case ast.UnaryOp(ast.USub(), operand):
            return tokens_of(operand)
        case ast.BinOp(left, ast.Mult() | ast.Div(), right) if not ex.uses_batch(right):
            return tokens_of(left)
        case ast.BinOp(left, ast.Mult(), right) if not ex.uses_batch(left):
            return tokens_of(right)
        case ast.BinOp(left, ast.Div(), right) if _is_total(left) or _reduction(bare(left)) == "sum":
            count = _without_guard(right)
            is_count = _is_total(count) or ex.called(count) == "numel"
            return Tokens(count, is_selection=_is_total(count)) if is_count else None
        case ast.Call() if ex.called(node) == "mean" and len(ex.operands(node)) == 1 and not node.keywords:
            mask = _mask_of(ex.operands(node)[0])
            return None if mask is None else Tokens(ex.filled("mask.sum()", mask=mask))
        case ast.Call():
            return _tokens_of_loss(node)
        case ast.Attribute(ast.Call() as call, "loss") | ast.Subscript(ast.Call() as call, ast.Constant("loss" | 0)):
            return _tokens_of_model(call)
    return None


def _is_total(node: ast.expr) -> bool:
    node = bare(node)
    return isinstance(node, ast.Call) and ex.called(node) == "sum" and len(ex.operands(node)) == 1 and not node.keywords


def _without_guard(count: ast.expr) -> ast.expr:
    """Without what keeps a division from 0: `+ 1e-8`, `.clamp(min=1)`."""
    if isinstance(count, ast.BinOp) and isinstance(count.op, ast.Add) and not ex.uses_batch(count.right):
        count = count.left
    return bare(count, _SAME_NUMBER | {"clamp", "clamp_min", "clip"})


def _mask_of(node: ast.expr) -> ast.expr | None:
    """The mask in `values[mask]`, also where two such are compared."""
    match node := bare(node, _SAME_ELEMENTS):
        case ast.Compare(_, _, [right]):
            return _mask_of(right)
        case ast.Subscript(_, index) if ex.uses_batch(index):
            inner = bare(index, _SAME_ELEMENTS - {"bool"})
            is_mask = isinstance(inner, ast.Compare | ast.UnaryOp) or ex.called(inner) in ("bool", "ne", "eq", "gt")
            return index if is_mask or "mask" in words(ex.batch_path(inner)) else None
        case ast.Call(args=[*_, mask]) if ex.called(node) == "masked_select":
            return mask
    return None


def _tokens_of_loss(call: ast.Call) -> Tokens | None:
    layer, ignored = ex.held(call.func), ex.keyword(call, "ignore_index")
    if isinstance(layer, CrossEntropyLoss | NLLLoss) and layer.weight is None:
        ignored = ast.Constant(layer.ignore_index)
    elif isinstance(call.func, ast.Call) and ex.called(call.func) in ("CrossEntropyLoss", "NLLLoss"):
        if call.func.args or _has_other_mean(call.func):
            return None
        ignored = ex.keyword(call.func, "ignore_index")
    elif ex.called(call) not in ("cross_entropy", "nll_loss") or len(call.args) > 2:
        return None
    target = call.args[1] if len(call.args) > 1 else ex.keyword(call, "target")
    if target is None or _has_other_mean(call):
        return None
    if (mask := _mask_of(target)) is not None:
        return Tokens(ex.filled("mask.sum()", mask=mask))
    target = bare(target, _SAME_ELEMENTS)
    number = ex.filled("(y != ignored).sum()", y=target, ignored=ignored or ast.Constant(-100))
    return Tokens(number, is_selection=ignored is not None and ex.held(ignored) != -100)


def _has_other_mean(call: ast.Call) -> bool:
    weight = ex.keyword(call, "weight")
    return _setting(call, "reduction", "mean") != "mean" or (weight is not None and ex.held(weight) is not None)


def _tokens_of_model(call: ast.Call) -> Tokens | None:
    """A model of the `transformers` kind is given labels, and returns their loss."""
    labels, model = ex.keyword(call, "labels"), ex.held(call.func)
    spread = next((given.value for given in call.keywords if given.arg is None), None)
    if labels is None and spread is not None:
        labels = ex.entry(spread, ast.Constant("labels"))
    names = {type(layer).__name__ for layer in modules(model).values()} if isinstance(model, Module) else set()
    if labels is None or not names or any("SequenceClassification" in name or "CTC" in name for name in names):
        return None
    shifts = any("CausalLM" in name or "LMHeadModel" in name for name in names)
    number = ex.filled("(y[:, 1:] != -100).sum()" if shifts else "(y != -100).sum()", y=labels)
    return Tokens(number, is_sure=False, is_selection=False)


def score_of(value: ast.expr) -> tuple[str, ast.Call | None] | None:
    """What a value is, if no mean of its parts can give it, and the call that makes it."""
    for node in (value, bare(value)):
        for call in calls_behind(node):
            if (score := score_named(ex.called(call))) and not is_mean(node):
                return score, call
    match node := bare(value):
        case ast.BinOp(inner, ast.Mult() | ast.Div(), ast.Constant()) | ast.BinOp(ast.Constant(), ast.Mult(), inner):
            return score_of(inner)
        case ast.BinOp(_, ast.Pow(), ast.Constant(0.5)):
            return _SCORES["sqrt"], None
        case ast.Subscript(inner, ast.Constant(0)) | ast.Attribute(inner, "statistic" | "correlation"):
            return score_of(inner)
        case ast.Call() if score := score_named(ex.called(node)):
            return score, node
    return None
