"""Receives every `self.log` call. A call that has been seen before costs one dict lookup and one copy."""

import threading
from collections.abc import Callable
from contextlib import suppress
from numbers import Real
from operator import itemgetter
from typing import Any, Protocol

import torch
from torch import Tensor
from torch import is_grad_enabled as grad_is_enabled
from torchmetrics import Metric

from lightning_logfix._capture import cuda_graphs, torch_compile_helpers
from lightning_logfix._capture.buffer import MAX_CACHED, CallBuffer
from lightning_logfix._capture.convert import BadArgument, plain_number, plain_size, plain_value
from lightning_logfix._capture.cuda_graphs import RawCall, RecordedCalls
from lightning_logfix._capture.dict_values import OWNER, has_entries, split
from lightning_logfix._capture.resolve import LogArguments, LoggingModule, Resolver, check_function, signature_of
from lightning_logfix._capture.sites import Sites, metric_site
from lightning_logfix._capture.stateful_tensors import RunningStateDetector
from lightning_logfix._capture.torch_compile_helpers import set_grad_enabled
from lightning_logfix._over_epoch import OverEpoch
from lightning_logfix._reduce.device_transfers import Device
from lightning_logfix._reduce.result_entries import expand
from lightning_logfix._types.errors_and_warnings import warn
from lightning_logfix._types.keys import Key
from lightning_logfix._types.packed_log_calls import BatchValues, CallSignature
from lightning_logfix._types.values import Number

# `extra` is a Metric's step value, or the tensor that the value is a copy of: in a tuple if it had a gradient.
TracedCall = tuple[RawCall, object, object, object]  # also copies of the value and the batch size, and `extra`
Traced = tuple[list[TracedCall], "Traced | None"]  # one graph's calls, and those of earlier graphs


class Listener(Protocol):
    """What `Capture` reports calls to: the running stage, such as training or validation."""

    def metric_logged(self, key: Key, metric: Metric, has_step_value: bool) -> None: ...

    def score_logged(self, key: Key, call: OverEpoch) -> object:
        """Receive a call whose value comes from `over_epoch`, and return its step value, if there is one."""

    def value_logged(self, key: Key, value: object) -> None:
        """Receive the first value from a batch-level call site, and each one from an epoch-level hook."""

    def follows(self, key: Key, value: object, original: object) -> bool:
        """Receive a batch-level call, and tell whether the next one must come here too. `value` may be a copy."""


class Capture:
    """Receives `self.log` calls in place of stock Lightning, and keeps them until `pack`. Call `enter` first."""

    replaces_stock = True

    def __init__(self, module: LoggingModule, resolver: Resolver, device: Device) -> None:
        self._module = module
        self.compiling = torch_compile_helpers  # for the routed `log`, which has no globals of its own
        self.outer: Any = module.module
        self.nested = module.nested
        self._left_out: set[tuple[str, str]] = set()  # by nested module and name
        self._resolver = resolver
        self.buffer = CallBuffer(device)
        self.traced: Traced | None = None  # calls that compiled code has left
        self.batch: object = None
        self.size: Number | None = None  # inferred from the batch when a call first needs it
        self.weight: Callable[[object, Number], Number] = lambda batch, guess: guess  # or `BatchSizes.weight`
        self._unweighed: Number | None = None  # that guess, until `pack` has passed it through `weight`
        self._last_guess: Number | None = None
        self.lock = threading.RLock()  # any thread may log, or read the Trainer's dicts
        self.watches_state = False  # only with accumulation, to keep the cost off other runs
        self.watches_metrics = False  # a value may be a Metric's result
        self.states = RunningStateDetector(module.holders)
        self._original: object = None  # the tensor behind the copy that is being logged for compiled code
        self._recorded = {True: RecordedCalls(), False: RecordedCalls()}  # by whether it is training
        self._on_cpu, self._on_cuda = device.device.type == "cpu", device.device.type == "cuda"
        self._scopes: dict[tuple[bool, int | None], Sites] = {}

    def enter(self, listener: Listener, training: bool, loader: int | None) -> None:
        """Assign the calls that follow to this stage and dataloader."""
        self._listener, self._training, self._loader = listener, training, loader
        self._sites = self._scopes.setdefault((training, loader), Sites())
        self._fast, self._latest, self._last_guess = self._sites.fast, self._sites.latest, None

    def name_loaders(self, names: dict[int, str]) -> None:
        """Set the dataloaders' names for the next evaluation. If they differ, its call sites are resolved anew."""
        if names != self._resolver.loader_names:
            self._resolver.loader_names = names
            self._scopes = {scope: sites for scope, sites in self._scopes.items() if scope[1] is None}

    def recheck_calls(self) -> None:
        """Clear the fast path's caches, so that each call site takes the slow path once more."""
        for sites in self._scopes.values():
            for known in (sites.fast, sites.latest, sites.metrics, sites.blocks):
                known.clear()

    @torch_compile_helpers.eager
    def log_nested(self, owner: str, call: RawCall, value: object, batch_size: object) -> None:
        """Record a call made by the nested LightningModule at the path `owner`."""
        for part, entry in split((*call, owner), value):
            self._leniently(self.log, part, entry, batch_size)

    def _leniently(self, log: Callable[..., None], call: RawCall, *values: object) -> None:
        """Call `log`, and turn an error into one warning per module and name.

        Stock drops most calls of nested modules unseen, so none may end a run.
        """
        try:
            log(call, *values)
        except Exception as error:
            if (site := (call[OWNER], repr(call[1]))) not in self._left_out:
                self._left_out.add(site)
                warn(f"LogFix leaves out a value of the nested module `{site[0]}`. {error}", never_raise=True)

    @torch_compile_helpers.never_compiled
    def log(self, call: RawCall, value: Any, batch_size: Any) -> None:
        """Record one call: copy its value and `batch_size` into the buffer. A new call goes to `_log_slowly`."""
        if self._on_cuda and cuda_graphs.is_recording():
            for part, entry in split(call, value):
                self._recorded[self._training].record(part, entry, batch_size)
            return
        lock = self.lock
        lock.acquire()  # `with` costs twice as much
        try:
            if self.traced is not None:
                self.take_traced()
            kind = type(value)
            form = value.dtype if kind is Tensor and (self._on_cpu or not value.is_cpu) else kind
            buffer = self.buffer
            slot = len(calls := buffer.calls)
            try:
                # Comparing with the name's last call is cheaper than hashing the call.
                signature: CallSignature | None
                known, known_form, size_type, signature = self._latest[call[1]]
                if known != call or known_form is not form or size_type is not type(batch_size):
                    signature = self._fast[call, form, size_type := type(batch_size)]
                copy = buffer.copiers[slot]
                if kind is not Tensor:  # NumPy's numbers would round and overflow in sums
                    buffer.numbers[slot] = int(value) if signature.integer else float(value)
                elif value.requires_grad and grad_is_enabled():
                    try:
                        set_grad_enabled(False)  # cheaper than `detach()`, which makes a tensor
                        copy(value)
                    finally:
                        set_grad_enabled(True)
                else:
                    copy(value)  # now, because callers go on to change the tensor in place
                if batch_size is None:
                    pass
                elif size_type is not Tensor:
                    buffer.sizes[slot] = batch_size if size_type is int else plain_number(batch_size)
                elif self._on_cpu or not batch_size.is_cpu:
                    buffer.size_copiers[slot](batch_size.detach() if batch_size.requires_grad else batch_size)
                else:
                    signature = None
            except (LookupError, TypeError, RuntimeError):  # a new call, a full buffer, or a tensor with dimensions
                signature = None
            if signature is None:
                self._log_slowly(call, value, batch_size)
                return
            if self.size is None and signature.infers_size:
                self._infer_size(signature.key)
            calls.append(self._classified(signature, value) if self.watches_state else signature)
        finally:
            lock.release()

    @torch_compile_helpers.never_compiled
    def _classified(self, signature: CallSignature, value: object) -> CallSignature:
        return self.states.signature_for(signature, value if self._original is None else self._original)

    @torch_compile_helpers.eager
    def log_dict(self, hook: str, options: RawCall, entries: dict[str, Any], batch_size: Any) -> None:
        """Record the entries of one `self.log_dict` call."""
        if self._on_cuda and cuda_graphs.is_recording():
            for name, value in entries.items():
                self.log((hook, name, *options), value, batch_size)
        else:
            with self.lock:
                self._log_together(hook, options, entries, batch_size)

    def _log_together(self, hook: str, options: RawCall, entries: dict[str, Any], batch_size: Any) -> None:
        """Copy the scalar tensors of each dtype together, and pass the rest on."""
        if self.traced is not None:
            self.take_traced()
        alike: dict[torch.dtype | None, list[str]] = {}
        for name, value in entries.items():
            plain = type(value) is Tensor and not value.ndim and (self._on_cpu or not value.is_cpu)
            alike.setdefault(value.dtype if plain else None, []).append(name)
        size_type, known, others = type(batch_size), self._sites.blocks, alike.pop(None, [])
        if size_type is Tensor and (batch_size.ndim or (batch_size.is_cpu and not self._on_cpu)):
            size_type = object  # matches no cached block, so the entries are logged one by one
        try:
            blocks = [known[(hook, options, size_type, dtype, *names)] for dtype, names in alike.items()]
        except (KeyError, TypeError):
            for name, value in entries.items():
                self.log((hook, name, *options), value, batch_size)
            if len(known) > MAX_CACHED:
                known.clear()
            with suppress(KeyError, TypeError):  # these calls do not take the fast path at all
                for dtype, names in alike.items():
                    signatures = [self._fast[(hook, name, *options), dtype, size_type] for name in names]
                    known[(hook, options, size_type, dtype, *names)] = signatures
            return
        for signatures, names in zip(blocks, alike.values(), strict=True):
            if batch_size is None and self.size is None:
                self._infer_size(next((signature.key for signature in signatures if signature.infers_size), None))
            try:
                with torch.no_grad():
                    block = torch.stack(itemgetter(*names)(entries) if len(names) > 1 else (entries[names[0]],))
            except RuntimeError:  # the values are on several devices
                others += names
            else:
                if self.watches_state:
                    signatures = list(map(self.states.signature_for, signatures, map(entries.get, names)))
                self.buffer.add(signatures, block, plain_size(batch_size, self._on_cpu))
        for name in others:
            self.log((hook, name, *options), entries[name], batch_size)

    @torch_compile_helpers.eager
    def take_traced(self) -> None:
        """Record the calls that compiled code has left in `traced`, oldest first."""
        calls: list[TracedCall] = []
        with self.lock:
            while self.traced is not None:
                newer, self.traced = self.traced
                calls[:0] = newer
            self._resolver.has_frames = False
            try:
                for call, value, batch_size, extra in calls:
                    self._log_copy(call, value, batch_size, extra)
            finally:
                self._resolver.has_frames = True

    def _log_copy(self, call: RawCall, value: object, batch_size: object, extra: object) -> None:
        """Record a call that compiled code or a CUDA graph has left behind.

        Compiled code gives a nested module in place of its path, and cannot tell whether the trained module holds it.
        If it does not, the call is dropped.
        """
        at = OWNER
        if len(call) == at or (isinstance(call[at], str) and not call[at]):
            self._log_late(call, value, batch_size, extra)
        elif owner := call[at] if isinstance(call[at], str) else self.nested.path_of(call[at]):
            self._leniently(self._log_late, (*call[:at], owner, *call[at + 1 :]), value, batch_size, extra)

    def _log_late(self, call: RawCall, value: object, batch_size: object, extra: object) -> None:
        if type(value) is not Tensor and isinstance(value, Metric):
            self._log_slowly(call, value, batch_size, ... if self._resolver.has_frames else extra)
            return
        if type(value) is OverEpoch:  # a CUDA graph refills the memory of its copies
            value = OverEpoch(value.function, value.arguments)
        try:
            self._original = extra[0].detach().requires_grad_() if isinstance(extra, tuple) else extra
            self.log(call, value, batch_size)
        finally:
            self._original = None

    def log_recorded(self) -> None:
        """At a batch's end: log what a CUDA graph has left in place of the calls that it was recorded from."""
        if (recorded := self._recorded[self._training]).calls:
            recorded.log_again(self._log_copy, {(call.key.hook, call.key.name) for call in self.buffer.calls})

    def pack(self) -> BatchValues | None:
        """Return the calls made since the last `pack`, or None if there are none. The caller holds the lock."""
        if self.traced is not None:
            self.take_traced()
        if (guess := self._unweighed) is not None:
            self.size, self._unweighed = self.weight(self.batch, guess), None
        return self.buffer.pack(self.size)

    @torch_compile_helpers.never_compiled
    def _infer_size(self, key: Key | None) -> None:
        """Set `size` to Lightning's guess of the batch size.

        The guess is the first tensor's length, so a batch with the same length as the last needs no search.
        """
        batch: Any = self.batch
        if key is None or batch is None:
            return
        first = batch[0] if type(batch) in (list, tuple) and batch else batch
        if type(first) is Tensor and first.ndim and not first.is_nested and first.size(0) == self._last_guess:
            self.size = self._unweighed = self._last_guess
        else:
            self._search_size(key)

    @torch_compile_helpers.eager
    def _search_size(self, key: Key) -> None:
        try:
            self.size = self._unweighed = self._last_guess = self._module.batch_size(self.batch)
        except self._module.misconfiguration as error:
            if key.on_epoch:  # else a synced step key, which stock accepts
                place = f" ({key.location})" if key.location else ""
                raise type(error)(f"`self.log({key.name!r}, ...)` in `{key.hook}`{place}: {error}") from None

    @torch_compile_helpers.eager
    def _log_slowly(self, raw: RawCall, value: object, batch_size: object, step_value: object = ...) -> None:
        """Check the call, bring its value and size into a plain form, and remember how."""
        if type(value) is not Tensor and isinstance(value, Metric):
            step_value = self._module.step_value(value) if step_value is ... else step_value
            if batch_size is None and self._log_known_metric(raw, value, step_value):
                return
        call, resolver = LogArguments(*raw), self._resolver
        try:
            if not isinstance(call.name, str):
                raise BadArgument(TypeError, "the name must be a string.")
            if has_entries(value):
                for part, entry in split(raw, value):
                    self.log(part, entry, batch_size)
                return
            if type(value) is OverEpoch:
                self._log_score(call.for_over_epoch(), value, plain_size(batch_size, self._on_cpu))
                return
            overrides = resolver.overrides.of(call.name)
            traced = not resolver.has_frames
            plain = value if isinstance(value, Metric) else plain_value(call.name, value, self._on_cpu, traced)
            key = self._key(call, value if isinstance(value, Metric) else None)
            size = plain_size(overrides.get("batch_size", batch_size), self._on_cpu)
        except BadArgument as problem:
            reason = resolver.as_metrics_result(call.name, value) or str(problem)
            raise resolver.refusal(problem.kind, call, reason) from None
        if key.is_muted:
            return
        if size is None and self._training and self._module.steps_over_iterator:
            reason = "a `training_step` that takes `dataloader_iter` hides the batch. Pass batch_size=."
            raise resolver.misuse(call, reason)
        if isinstance(plain, Metric):
            self._listener.metric_logged(key, plain, step_value is not None)
            signatures = self._log_step_value(key, step_value, size)
            if size is None and (site := metric_site(raw, plain, step_value)) is not None:
                self._sites.metrics[site] = key, signatures
            return
        dtype = value.dtype if isinstance(value, Tensor) else None
        known = len(self._sites.signatures)
        signature = self._signature(key, dtype, plain, size)
        original = value if self._original is None else self._original
        if not key.per_batch or len(self._sites.signatures) > known:
            self._listener.value_logged(key, value)
        is_followed = self.watches_metrics and key.per_batch and self._listener.follows(key, value, original)
        if signature.infers_size and self.size is None:
            self._infer_size(key)
        self.buffer.add([self._classified(signature, value) if self.watches_state else signature], plain, size)
        is_tensor = plain is value and type(value) is Tensor
        if type(batch_size) is Tensor:
            is_quick = is_tensor and size is batch_size
        else:
            is_quick = (is_tensor or isinstance(value, Real)) and (batch_size is None or isinstance(batch_size, Real))
        if key.per_batch and is_quick and not is_followed and "batch_size" not in overrides:
            with suppress(TypeError):  # an argument that cannot be hashed
                self._fast[raw, dtype or type(value), type(batch_size)] = signature
                self._latest[call.name] = raw, dtype or type(value), type(batch_size), signature

    def _log_known_metric(self, raw: RawCall, metric: Metric, step_value: Any) -> bool:
        site = metric_site(raw, metric, step_value)
        if site is None or (known := self._sites.metrics.get(site)) is None:
            return False
        key, signatures = known
        self._listener.metric_logged(key, metric, step_value is not None)
        if signatures:
            self.buffer.add(signatures, step_value, None)
        return True

    def _log_score(self, call: LogArguments, value: OverEpoch, size: Tensor | Number | None) -> None:
        check_function(self._resolver, call, value)
        if not (key := self._key(call, OverEpoch)).is_muted:
            self._log_step_value(key, self._listener.score_logged(key, value), size)

    def _log_step_value(self, key: Key, step_value: object, size: Tensor | Number | None) -> list[CallSignature]:
        """Buffer the step value of a Metric or of `over_epoch`, one call per entry, and return their signatures."""
        added = []
        if key.on_step and step_value is not None:
            for keys, tensor, whole in expand(key, step_value):
                if not whole:
                    self._resolver.adopt(keys)
                    signatures = [self._signature(part, tensor.dtype, tensor, size) for part in keys]
                    self.buffer.add(signatures, tensor, size)
                    added += signatures
        return added

    def _key(self, call: LogArguments, metric: Metric | type[OverEpoch] | None) -> Key:
        with suppress(KeyError, TypeError):
            return self._sites.keys[call, id(metric)]
        key = self._resolver.key(call, metric, self._training, self._loader)
        with suppress(TypeError):
            self._sites.keys[call, id(metric)] = key
        return key

    def _signature(self, key: Key, dtype: torch.dtype | None, value: object, size: object) -> CallSignature:
        form = (key, dtype, type(value), type(size))
        if form not in self._sites.signatures:
            self._sites.signatures[form] = signature_of(key, dtype, value, size)
        return self._sites.signatures[form]
