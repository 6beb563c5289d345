"""The path that every `self.log` call takes: one dict lookup and one copy."""

import numbers
from collections.abc import Iterable
from operator import itemgetter
from typing import Any, Protocol

import torch
from torch import Tensor
from torch import is_grad_enabled as grad_is_enabled
from torchmetrics import Metric

from lightning_logfix._capture.resolve import Arguments, Resolver, not_scalar, note_dtype
from lightning_logfix._compat import dynamo
from lightning_logfix._compat.dynamo import set_grad_enabled
from lightning_logfix._compat.view import TrainerView
from lightning_logfix._model.batches import BatchValues, CallSignature, Layout, Sizing
from lightning_logfix._model.keys import Key
from lightning_logfix._model.values import Number
from lightning_logfix._reduce.device import Device
from lightning_logfix._reduce.expand import expand
from lightning_logfix._reduce.reductions import REDUCTIONS, Mean

_CELLS = 128
_MAX_CACHED = 64  # layouts and dict shapes; a program that logs a random subset makes a new one each batch
_PLAIN_SIZES = (type(None), int, float)


class Listener(Protocol):
    def metric_logged(self, key: Key, metric: Metric, has_step_value: bool) -> None: ...

    def value_logged(self, key: Key, value: Any) -> None:
        """Called for the first value from a batch-level call site, and for each one from an epoch-level hook."""


class _Sites:
    """Resolved call sites of one stage and dataloader."""

    def __init__(self) -> None:
        self.fast: dict[tuple[Any, ...], CallSignature] = {}
        self.latest: dict[str, tuple[tuple[Any, ...], Any, type, CallSignature]] = {}  # by name, one entry of `fast`
        self.keys: dict[tuple[Any, ...], Key] = {}
        self.signatures: dict[tuple[Any, ...], CallSignature] = {}
        self.blocks: dict[tuple[Any, ...], list[CallSignature]] = {}


class Capture:
    """Collects calls until `cut` packs them into a `BatchValues`."""

    def __init__(self, view: TrainerView, resolver: Resolver, device: Device, listener: Listener, fixes: bool) -> None:
        self._view = view
        self._resolver = resolver
        self._device = device
        self._listener = listener
        self.fixes = fixes
        self.traced: Any = None  # calls from compiled code, as nested pairs: (a graph's calls, the older pair)
        self.batch: Any = None
        self.size: Number | None = None  # inferred from the batch when a call first needs it
        self._on_cpu = device.device.type == "cpu"
        staging = device.zeros(_CELLS)
        with torch.inference_mode(False):
            self._cells = [staging[i] for i in range(_CELLS)]
            self._heads = [staging[:count] for count in range(_CELLS + 1)]
        self._used = 0
        self._pieces: list[Tensor] = []
        self._calls: list[CallSignature] = []
        self._numbers: list[Number] = []
        self._sizes: list[Number] = []
        self._layouts: dict[tuple[CallSignature, ...], Layout] = {}
        self._scopes: dict[tuple[bool, int | None], _Sites] = {}
        self.enter(True, None)

    def enter(self, training: bool, loader: int | None) -> None:
        self._training, self._loader = training, loader
        if (training, loader) not in self._scopes:
            self._scopes[training, loader] = _Sites()
        self._sites = self._scopes[training, loader]
        self._fast, self._latest = self._sites.fast, self._sites.latest

    @dynamo.never_compiled
    def log(self, call: tuple[Any, ...], value: Any, batch_size: Any) -> None:
        if self.traced is not None:
            self.drain()
        kind = type(value)
        form = value.dtype if kind is Tensor and not value.ndim and (self._on_cpu or not value.is_cpu) else kind
        try:
            # Comparing with the name's last call is cheaper than hashing the call.
            known, known_form, size_type, signature = self._latest[call[1]]
            if known != call or known_form is not form or size_type is not type(batch_size):
                signature = self._fast[call, form, type(batch_size)]
        except (KeyError, TypeError):
            signature = None
        if signature is None:
            self._log_slowly(call, value, batch_size)
            return
        if batch_size is not None:
            self._sizes.append(batch_size)
        elif self.size is None and signature.infers_size:
            self._infer_size(signature.key)
        if kind is Tensor:
            used = self._used
            if used == _CELLS:
                self._spill()
                used = 0
            # Copied now, because callers go on to change the tensor in place.
            if value.requires_grad and grad_is_enabled():
                try:
                    set_grad_enabled(False)  # cheaper than `detach()`, which makes a tensor
                    self._cells[used].copy_(value)
                finally:
                    set_grad_enabled(True)
            else:
                self._cells[used].copy_(value)
            self._used = used + 1
        else:
            self._numbers.append(value)
        self._calls.append(signature)

    @dynamo.eager
    def log_dict(self, hook: str, options: tuple[Any, ...], entries: dict[str, Any], batch_size: Any) -> None:
        """Copy the scalar tensors of each dtype with one operation, and pass the rest on."""
        if self.traced is not None:
            self.drain()
        alike: dict[torch.dtype | None, list[str]] = {}
        for name, value in entries.items():
            plain = type(value) is Tensor and not value.ndim and (self._on_cpu or not value.is_cpu)
            alike.setdefault(value.dtype if plain else None, []).append(name)
        size_type = type(batch_size)
        try:
            blocks = [self._sites.blocks[(hook, options, size_type, d, *names)] for d, names in alike.items() if d]
        except (KeyError, TypeError):
            for name, value in entries.items():
                self.log((hook, name, *options), value, batch_size)
            self._remember_blocks(hook, options, size_type, alike)
            return
        others = alike.pop(None, ())
        for signatures, names in zip(blocks, alike.values(), strict=True):
            if batch_size is None and self.size is None:
                self._infer_size(next((signature.key for signature in signatures if signature.infers_size), None))
            values = itemgetter(*names)(entries) if len(names) > 1 else (entries[names[0]],)
            try:
                with torch.no_grad():
                    block = torch.stack(values)
            except RuntimeError:  # the values are on several devices
                others = [*others, *names]
                continue
            self._add_block(signatures, block, batch_size)
        for name in others:
            self.log((hook, name, *options), entries[name], batch_size)

    def _remember_blocks(
        self, hook: str, options: tuple[Any, ...], size_type: type, alike: dict[Any, list[str]]
    ) -> None:
        blocks = self._sites.blocks
        if len(blocks) > _MAX_CACHED:
            blocks.clear()
        try:
            for dtype, names in alike.items():
                if dtype is not None:
                    signatures = [self._fast[(hook, name, *options), dtype, size_type] for name in names]
                    blocks[(hook, options, size_type, dtype, *names)] = signatures
        except (KeyError, TypeError):
            pass  # these calls do not take the fast path at all

    @dynamo.eager
    def drain(self) -> None:
        """Take the calls that compiled code left behind."""
        calls: list[Any] = []
        while self.traced is not None:
            newer, self.traced = self.traced
            calls[:0] = newer
        self._resolver.traced = True
        try:
            for call, value, batch_size, step_value in calls:
                if type(value) is not Tensor and isinstance(value, Metric):
                    self._log_slowly(call, value, batch_size, step_value)
                else:
                    self.log(call, value, batch_size)
        finally:
            self._resolver.traced = False

    def cut(self) -> BatchValues | None:
        """Pack the calls made since the last cut."""
        if self.traced is not None:
            self.drain()
        if not self._calls:
            return None
        shape = tuple(self._calls)
        layout = self._layouts.get(shape)
        if layout is None:
            if len(self._layouts) > _MAX_CACHED:
                self._layouts.clear()
            layout = self._layouts[shape] = Layout(shape)
        self._spill()
        pieces = self._pieces
        row = None if not pieces else pieces[0] if len(pieces) == 1 else torch.cat(pieces)
        record = BatchValues(layout, row, self._numbers, self._sizes, 1 if self.size is None else self.size)
        self._calls, self._pieces, self._numbers, self._sizes = [], [], [], []
        return record

    @dynamo.never_compiled
    def _spill(self) -> None:
        if self._used:
            self._pieces.append(self._heads[self._used].clone())
            self._used = 0

    def _add_block(self, signatures: list[CallSignature], block: Tensor, size: Number | None) -> None:
        self._spill()
        self._pieces.append(block.to(self._device.device, self._device.dtype))
        self._calls += signatures
        if size is not None:
            self._sizes += [size] * len(signatures)

    @dynamo.eager
    def _infer_size(self, key: Key | None) -> None:
        if key is None or self.batch is None:
            return
        try:
            self.size = self._view.batch_size(self.batch)
        except self._view.misconfiguration as error:
            if not key.on_epoch:  # a synced step key, which stock accepts
                return
            place = f" ({key.location})" if key.location else ""
            raise type(error)(f"`self.log({key.name!r}, ...)` in `{key.hook}`{place}: {error}") from None

    @dynamo.eager
    def _log_slowly(self, raw: tuple[Any, ...], value: Any, batch_size: Any, step_value: Any = ...) -> None:
        try:
            self._check_and_record(raw, value, batch_size, step_value)
        except Exception:
            if self.fixes:  # in audit mode stock has accepted the call, and has the last word
                raise

    def _check_and_record(self, raw: tuple[Any, ...], value: Any, batch_size: Any, step_value: Any) -> None:
        """Check the call, bring its value and size into a plain form, and remember how."""
        call = Arguments(*raw)
        if not isinstance(call.name, str):
            raise self._resolver.refusal(TypeError, call, "the name must be a string.")
        metric = value if isinstance(value, Metric) else None
        plain = None if metric is not None else self._plain_value(call, value)
        key = self._key(call, metric)
        overrides = self._resolver.overrides(call.name)
        size = self._plain_size(call, overrides.get("batch_size", batch_size))
        if size is None and self._training and self._view.steps_over_iterator:
            problem = "a `training_step` that takes `dataloader_iter` hides the batch. Pass batch_size=."
            raise self._resolver.misuse(call, problem)
        if metric is not None:
            step_value = self._view.step_value(metric) if step_value is ... else step_value
            self._listener.metric_logged(key, metric, step_value is not None)
            if key.on_step and step_value is not None:
                self._record_result(key, step_value, size)
            return
        dtype = value.dtype if isinstance(value, Tensor) else None
        known = len(self._sites.signatures)
        signature = self._signature(key, dtype, plain, size)
        if not key.per_batch or len(self._sites.signatures) > known:
            self._listener.value_logged(key, value)
        self._record(signature, plain, size)
        unchanged = type(value) in (float, int, bool) or (plain is value and type(value) is Tensor)
        unchanged = unchanged and "batch_size" not in overrides and type(batch_size) in _PLAIN_SIZES
        if key.per_batch and unchanged and _hashable(raw):
            self._fast[raw, dtype or type(value), type(batch_size)] = signature
            self._latest[call.name] = raw, dtype or type(value), type(batch_size), signature

    def _key(self, call: Arguments, metric: Metric | None) -> Key:
        site = (call, id(metric))
        if not _hashable(site):
            return self._resolver.key(call, metric, self._training, self._loader)
        if site not in self._sites.keys:
            self._sites.keys[site] = self._resolver.key(call, metric, self._training, self._loader)
        return self._sites.keys[site]

    def _signature(self, key: Key, dtype: torch.dtype | None, value: Any, size: Any) -> CallSignature:
        sizing: Sizing = "implicit" if size is None else "tensor" if isinstance(size, Tensor) else "number"
        on_device = isinstance(value, Tensor) or sizing == "tensor"
        integer = isinstance(value, int) if dtype is None else not dtype.is_floating_point
        form = (key, dtype, on_device, sizing, integer)
        if form not in self._sites.signatures:
            note_dtype(key, dtype)
            weighted = (
                (key.on_epoch or key.shares_steps)
                and key.metric is None
                and isinstance(REDUCTIONS[key.reduction], Mean)
            )
            infers = weighted and size is None
            self._sites.signatures[form] = CallSignature(key, on_device, sizing, dtype is None, integer, infers)
        return self._sites.signatures[form]

    def _record(self, signature: CallSignature, value: Any, size: Any) -> None:
        if signature.infers_size and self.size is None:
            self._infer_size(signature.key)
        cells = [value] if signature.on_device else []
        if signature.sizing == "tensor":
            cells.append(size)
        if self._used + len(cells) > _CELLS:
            self._spill()
        for offset, content in enumerate(cells):
            cell = self._cells[self._used + offset]
            if isinstance(content, Tensor):
                cell.copy_(content.detach())
            else:
                cell.fill_(content)
        self._used += len(cells)
        if not signature.on_device:
            self._numbers.append(value)
        if signature.sizing == "number":
            self._sizes.append(size)
        self._calls.append(signature)

    def _record_result(self, key: Key, result: Any, size: Any) -> None:
        for block in expand(key, result):
            if block.whole:
                continue
            self._resolver.adopt(block.keys)
            signatures = [self._signature(child, block.tensor.dtype, block.tensor, size) for child in block.keys]
            if isinstance(size, Tensor):
                pairs = self._device.zeros(len(signatures), 2)
                pairs[:, 0], pairs[:, 1] = block.tensor, size.detach()
                self._add_block(signatures, pairs.view(-1), None)
            else:
                self._add_block(signatures, block.tensor.clone(), size)

    def _plain_value(self, call: Arguments, value: Any) -> Tensor | Number:
        if isinstance(value, Tensor):
            if value.numel() != 1:
                problem = not_scalar(value.shape, f"self.log({call.name!r}, value.mean())")
                raise self._resolver.refusal(ValueError, call, problem)
            return self._plain_tensor(value)
        # A NumPy number comes out of a compiled graph as an array without dimensions.
        if isinstance(value, numbers.Number) or (self._resolver.traced and getattr(value, "shape", None) == ()):
            return _plain_number(value)
        fix = "Use `self.log_dict` for a flat dict" if isinstance(value, dict) else "Convert it with `float(value)`"
        problem = f"`{type(value).__name__}` values cannot be logged. {fix}, or log a number, a tensor or a Metric."
        raise self._resolver.refusal(ValueError, call, problem)

    def _plain_size(self, call: Arguments, size: Any) -> Tensor | Number | None:
        if size is None:
            return None
        if isinstance(size, Tensor) and size.numel() == 1:
            return self._plain_tensor(size)
        if isinstance(size, numbers.Real) or getattr(size, "shape", None) == ():
            return _plain_number(size)
        found = f"a tensor of shape {tuple(size.shape)}" if isinstance(size, Tensor) else f"a {type(size).__name__}"
        problem = f"batch_size is {found}, but must be one number, such as `len(y)` or `mask.sum()`."
        raise self._resolver.refusal(ValueError if isinstance(size, Tensor) else TypeError, call, problem)

    def _plain_tensor(self, tensor: Any) -> Tensor | Number:
        if type(tensor) is not Tensor:
            tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor  # a DTensor
            tensor = tensor.detach().as_subclass(Tensor)
        if tensor.is_cpu and not self._on_cpu:
            return tensor.item()  # it is on the host already, and an upload would wait for the device
        return tensor.reshape(()) if tensor.ndim else tensor


def _plain_number(value: Any) -> Number:
    value = value.item() if hasattr(value, "item") else value
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def _hashable(items: Iterable[Any]) -> bool:
    try:
        hash(items)
    except TypeError:
        return False
    return True
