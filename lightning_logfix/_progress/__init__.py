"""The progress bars that `lightning_logfix` exports, built on the preferred one of Lightning's two packages."""

from lightning_logfix._lightning import namespace
from lightning_logfix._progress.bars import bar_classes

LogFixProgressBar, LogFixRichProgressBar = bar_classes(namespace.preferred())
