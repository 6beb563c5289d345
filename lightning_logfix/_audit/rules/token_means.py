"""The rule about means over tokens."""

from lightning_logfix._audit import names
from lightning_logfix._audit.observe.base import Findings
from lightning_logfix._audit.rule import Rule
from lightning_logfix._types import events
from lightning_logfix._types.keys import STEP_HOOKS, Key


class UnweightedTokens(Rule):
    """A mean over tokens is logged without `batch_size`.

    Lightning then weighs each batch by its sequences, so a token in a batch of short sequences counts for
    more than one among long ones. The result depends on how the sequences are batched. You get a hint if the
    number of tokens in a sequence varies, and the targets are sequences too. `verify` measures it, and prints the
    `batch_size`.
    """

    name = "unweighted-tokens"
    varies_with = "batches"
    bad = 'loss = F.cross_entropy(logits.flatten(0, 1), y.flatten(), ignore_index=PAD)\nself.log("val_loss", loss)'
    good = 'self.log("val_loss", loss, batch_size=(y != PAD).sum())'

    def start(self) -> None:
        self._seen: set[Key] = set()
        self._unweighted: dict[Key, None] = {}

    def on_value(self, event: events.ValueLogged) -> None:
        key = event.key
        if key.hook in STEP_HOOKS and key.on_epoch and key not in self._seen and names.is_about_the_data(key.name):
            self._seen.add(key)
            self.watches_batches = True

    def on_batch(self, event: events.BatchEnded) -> None:
        signatures = (call.signature for values in event.values for call in values.layout.calls)
        self._unweighted |= {s.key: None for s in signatures if s.infers_size and s.key in self._seen and not s.integer}
        self.watches_batches = False

    def on_epoch_end(self, event: events.EpochEnded) -> Findings:
        by_loader: dict[int | None, list[Key]] = {}
        for key in [key for key in self._unweighted if key in event.published and not event.at.sanity]:
            del self._unweighted[key]
            # Fix mode has given a Metric's own result, or another rule has a word on the same argument.
            if not (event.has_mended(key, "result") or self.findings.get("batch-size-guess", key.tag)):
                by_loader.setdefault(key.loader, []).append(key)
        for loader, keys in by_loader.items():
            if part := self.tokens.varying(event.at.training, loader):
                # One key speaks for the others, unless the names show which are losses.
                for key in [key for key in keys if names.has(key.name, names.LOSSES)] or keys[:1]:
                    message = f"{key.tag!r} is likely a mean over tokens: their number in `{part}` varies"
                    yield self.hint(key, f"{message}, and the call has no batch_size.")
