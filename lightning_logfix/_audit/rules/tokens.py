"""The rule about means over tokens."""

import ast
from typing import NamedTuple

from lightning_logfix._audit import weighing
from lightning_logfix._audit.advice import Code
from lightning_logfix._audit.flow import expressions as ex
from lightning_logfix._audit.flow import meaning
from lightning_logfix._audit.flow.trace import Logged, Trace
from lightning_logfix._audit.rule import Rule
from lightning_logfix._audit.watcher import Findings
from lightning_logfix._audit.weighing import Counter, Weighing
from lightning_logfix._model import events
from lightning_logfix._model.keys import Key
from lightning_logfix._reduce.reductions import REDUCTIONS

_TRIES = 3  # epochs in which to measure a key
_ENOUGH = 512  # training batches after which a key is let go, if the weights have made no difference


class _Suspect(NamedTuple):
    """A key whose value is a mean over tokens, in one epoch."""

    logged: Logged
    counter: Counter
    weighing: Weighing


class UnweightedTokens(Rule):
    """A mean over tokens is logged without `batch_size`.

    Lightning then weighs each batch by its sequences, so a token in a batch of short sequences counts for
    more than one among long ones. The result depends on how the sequences are batched. LogFix reads from
    your source what the mean divides by: the targets of a cross-entropy, or the sum of a mask. It counts
    that in each batch, and reports only if those weights give another number. For the loss that a
    library's model returns it says "likely".
    """

    name = "unweighted-tokens"
    varies_with = "batches"
    bad = 'loss = F.cross_entropy(logits.flatten(0, 1), y.flatten(), ignore_index=PAD)\nself.log("val_loss", loss)'
    good = 'self.log("val_loss", loss, batch_size=(y != PAD).sum())'

    def start(self) -> None:
        self._new: dict[Key, str] = {}  # with their stage, until their first batch has ended
        self._suspects: dict[Key, _Suspect] = {}
        self._tries: dict[Key, int] = {}
        self._traces: dict[str, Trace] = {}
        self._is_early = True

    def on_value(self, event: events.ValueLogged) -> None:
        key = event.key
        if key.per_batch and key.on_epoch and key.reduction == "mean" and key not in self._tries and self.is_open(key):
            self._new[key], self._tries[key] = event.at.stage, 0
            self.watches_batches = True

    def on_batch(self, event: events.BatchEnded) -> None:
        if self._new:
            self._examine(event)
        counts: dict[ast.expr, weighing.Scalar | None] = {}
        for values in event.values:
            for call in values.layout.calls:
                if (suspect := self._suspects.get(call.signature.key)) is None:
                    continue
                if (expression := suspect.counter.expression) not in counts:
                    counts[expression] = suspect.counter.of(event.batch)
                if (count := counts[expression]) is None or not call.signature.infers_size:
                    self._let_go(call.signature.key)
                elif call.signature.on_device and values.row is not None:
                    suspect.weighing.add(values.row[call.at], count, values.size)
                else:
                    suspect.weighing.add(values.numbers[call.at], count, values.size)

    def _examine(self, event: events.BatchEnded) -> None:
        new, self._new = self._new, {}
        if weighing.has_sequences(event.batch):
            for key, stage in new.items():
                if stage not in self._traces:
                    self._traces[stage] = Trace.of_batches(self.trainer.module, stage)
                logged = self._traces[stage].logged(key)
                if logged and (counter := weighing.token_counter(meaning.tokens_of(logged.value), event.batch)):
                    self._suspects[key] = _Suspect(logged, counter, Weighing(self.trainer.device))
        self.watches_batches = bool(self._suspects)

    def _let_go(self, key: Key) -> None:
        del self._suspects[key]
        self.watches_batches = bool(self._suspects or self._new)

    def on_write(self, event: events.StepsWritten) -> None:
        """Packed text has as many tokens in each sequence, and its epoch may never end."""
        for key, suspect in list(self._suspects.items()):
            if self._is_early and key.training and suspect.weighing.batches >= _ENOUGH:
                means = suspect.weighing.means()
                if means is None or abs(means.plain - means.weighted) <= 1e-9 * means.magnitude:
                    self._let_go(key)
        self._is_early &= all(suspect.weighing.batches < _ENOUGH for suspect in self._suspects.values())

    def on_epoch_end(self, event: events.EpochEnded) -> Findings:
        for key, suspect in list(self._suspects.items()):
            if key.training != event.at.training:
                continue
            self._suspects[key] = suspect._replace(weighing=Weighing(self.trainer.device))
            if not event.at.sanity and key in event.totals:
                self._tries[key] += 1
                yield from self._judge(key, suspect, event)
            if self._tries[key] >= _TRIES or not self.is_open(key):
                self._let_go(key)

    def _judge(self, key: Key, suspect: _Suspect, event: events.EpochEnded) -> Findings:
        means, is_sure = suspect.weighing.means(), suspect.counter.is_sure
        if event.missing_batches:  # a resume has left only a part of the epoch to measure
            return
        if means is None or not means.differ() or not means.is_plain(REDUCTIONS["mean"].result(event.totals[key])):
            return
        if self.findings.get("batch-size-guess", key.tag):  # the same argument is missing
            return
        message = (
            f"{key.tag!r} is {'' if is_sure else 'likely '}a mean over tokens, but its batches are weighted by their"
            " numbers of sequences."
        )
        call, logged = suspect.logged.call, event.published.get(key)
        fix = self.advice.in_words(key, "pass the number of tokens that the mean is over as `batch_size`")
        if size := ex.in_local_names(suspect.counter.expression, call.place.before):
            fix = self.advice.with_arguments(key, batch_size=Code(ast.unparse(size)))
        correct = self.if_alone(means.weighted) if is_sure else None
        yield self.finding(key, message, fix, logged, correct)
