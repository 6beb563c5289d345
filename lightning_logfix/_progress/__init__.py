"""The progress bars, for the namespace that `from lightning_logfix import ...` serves."""

from lightning_logfix._compat import namespace
from lightning_logfix._progress.bars import bar_classes

LogFixProgressBar, LogFixRichProgressBar = bar_classes(namespace.preferred())
