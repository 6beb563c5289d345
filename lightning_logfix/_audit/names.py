"""Guesses from the words in a key's name what it measures. A name only ever gives a hint, or keeps a rule silent."""

import re
from typing import NamedTuple


class Score(NamedTuple):
    """A kind of score that is no mean over samples."""

    description: str
    ranks_samples: bool = False


_CURVE = Score("an area under a curve", ranks_samples=True)
_CORRELATION = Score("a correlation", ranks_samples=True)
_SCORES = {
    **dict.fromkeys(("auroc", "auc", "rocauc", "aucroc", "auprc", "prauc", "aupr"), _CURVE),
    **dict.fromkeys(("f1", "f1score", "fbeta", "fscore", "macrof1", "microf1"), Score("an F-score")),
    **dict.fromkeys(("rmse", "nrmse", "rmsle"), Score("an RMSE")),
    **dict.fromkeys(("perplexity", "ppl"), Score("a perplexity")),
    **dict.fromkeys(("r2", "r2score", "rsquared"), Score("an R2")),
    **dict.fromkeys(("mcc", "pearson", "spearman", "pearsonr", "spearmanr"), _CORRELATION),
    **dict.fromkeys(("corr", "corrcoef"), _CORRELATION),
    **dict.fromkeys(("kappa", "miou"), Score("a score of a confusion matrix")),
}
# These only as the whole name: with more words, as in `recall@5` or `dice_per_image`, they are means over samples.
_ALONE = dict.fromkeys(("precision", "recall", "iou", "dice", "balanced acc", "balanced accuracy"), _SCORES["kappa"])
_ALONE |= dict.fromkeys(("ap", "average precision"), _CURVE)
_MEAN_AVERAGE_PRECISION = Score("a mean average precision", ranks_samples=True)
_NO_SCORE = {"loss", "best", "threshold", "weight", "lr", "penalty", "reg", "lambda", "coef", "time", "batch"}
_NO_SCORE |= {"log", "rouge"}  # a log-perplexity is a plain mean
_BESIDE_MAP = {"metric", "metrics", "bbox", "box", "segm", "coco"}

STAGES = {"train", "training", "fit", "val", "valid", "validate", "validation", "test", "eval", "dev"}
LOSSES = {"loss", "nll", "ce", "xent"}
TARGETS = {"y", "label", "labels", "target", "targets"}
GRADIENTS = {"grad", "grads", "gradient", "gradients", "gradnorm", "gnorm"}
BATCH_SIZE = {"bs", "bsz", "batch", "batchsize", "size"}
BEST = {"best", "min", "max", "lowest", "highest"}
NEGATED = {"neg", "negative", "minus", "inv", "inverse", "over", "win", "gain", "reduced", "vs"}
CUMULATIVE = {"best", "total", "seen", "cumulative", "cum", "running", "lifetime", "far"}
SMOOTHED = {"ema", "running", "smooth", "smoothed", "moving"}
PROGRESS = {"step", "steps", "epoch", "iter", "iteration", "lr", "learning", "samples", "tokens", "time"}
# What describes a process, and not its data.
MACHINE = {"time", "duration", "elapsed", "sec", "secs", "seconds", "ms", "minutes", "throughput", "speed"}
MACHINE |= {"mem", "memory", "vram", "ram", "gb", "mb", "gib", "mib", "gpu", "cpu", "rank", "local", "seed"}


def words(name: str) -> list[str]:
    """Split a key or class name into lower-case words: "valRMSE/heatmap_loss" has val, rmse, heatmap, loss."""
    name = re.sub(r"mAP(?![A-Z][A-Z]|[A-Z]$|E)", "_map_", name)
    return [word.lower() for word in re.findall(r"[A-Z]+\d*(?![a-z])|[A-Z]?[a-z]+\d*|\d+", name)]


def has(name: str, vocabulary: set[str]) -> bool:
    """Tell whether a name has one of these words."""
    return not vocabulary.isdisjoint(words(name))


def subject(name: str) -> list[str]:
    """Return the words of a name that say what is measured, without those for the stage."""
    return [word for word in words(name) if word not in STAGES]


def score_of(name: str) -> Score | None:
    """Return the kind of score that a name suggests, or None."""
    if has(name, _NO_SCORE):
        return None
    # "map" is an everyday word, as in `attention_map`.
    others = [word for word in subject(name) if word not in _BESIDE_MAP and not word.isdigit()]
    if ("mAP" in name and "map" in others) or (len(others) == 1 and others[0].rstrip("0123456789") == "map"):
        return _MEAN_AVERAGE_PRECISION
    alone = _ALONE.get(" ".join(word for word in subject(name) if word not in ("macro", "weighted", "score", "epoch")))
    return next((_SCORES[word] for word in others if word in _SCORES), alone)


def is_about_the_data(name: str) -> bool:
    """Tell whether a name may be that of a score or a loss, and not of a time, a count or a schedule."""
    others = set(subject(name)) - {"epoch", "step"} or set(subject(name))  # as in `val_acc_epoch`
    return has(name, LOSSES) or others.isdisjoint(MACHINE | PROGRESS | GRADIENTS | SMOOTHED)
