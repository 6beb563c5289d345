"""The progress bars, for the namespace that `from lightning_logfix import ...` serves."""

from lightning_logfix._lightning import namespace
from lightning_logfix._progress.bars import bar_classes

LogFixProgressBar, LogFixRichProgressBar = bar_classes(namespace.preferred())
