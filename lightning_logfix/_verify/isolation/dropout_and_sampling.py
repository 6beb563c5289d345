"""Controls what is random in a step, so that runs compare: dropout, batch statistics, augmentation and sampling."""

import copy
import itertools
import zlib
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn import Module, RNNBase
from torch.overrides import TorchFunctionMode
from torch.utils.data import Dataset

from lightning_logfix._torchmetrics.state import modules
from lightning_logfix._utils.access_paths import attributes_of
from lightning_logfix._utils.random_state import random_state_kept, seed_all

_DROPOUTS = {"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"}
_SAMPLING = {"rand", "randn", "randint", "randperm", "normal", "uniform", "random", "bernoulli", "multinomial"}
_SAMPLING |= {"poisson", "exponential", "gumbel_softmax", "dropout"}
_COUNT = "num_batches_tracked"
_CPU = torch.device("cpu")


class WithoutDropout(TorchFunctionMode):
    """Makes dropout and batch norm act as in an evaluation.

    The layers stay in train mode, on which names and code paths may depend.
    """

    def __init__(self, module: Module) -> None:
        super().__init__()
        layers = modules(module).values()
        # Batch norm's count would make each step look like one that changes the model.
        self._counts = {id(count) for layer in layers if (count := layer._buffers.get(_COUNT)) is not None}
        for layer in layers:
            if isinstance(layer, RNNBase):
                layer.dropout = 0.0  # the caller puts the module back

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> object:
        name, args, kwargs = getattr(func, "__name__", ""), list(args), dict(kwargs or {})
        if args and (name.rstrip("_") in _DROPOUTS or (name == "add_" and id(args[0]) in self._counts)):
            return args[0]
        if name == "scaled_dot_product_attention":
            args[4:5] = [0.0] * len(args[4:5])
            kwargs |= {} if len(args) > 4 else {"dropout_p": 0.0}
        # These pass `training` on by name.
        elif func in (F.multi_head_attention_forward, F.rrelu) or (func is F.batch_norm and args[1] is not None):
            kwargs["training"] = False
        return func(*args, **kwargs)


def _middle(args: Sequence[Any], kwargs: Mapping[str, Any]) -> int:
    """Return the middle of the range that `randint` has been given."""
    given = [bound for bound in (*args, kwargs.get("low"), kwargs.get("high")) if isinstance(bound, Integral)]
    return int(sum(given)) // 2


# What stands for a draw, by the function's name. Each gets the real draw, and then the function's own arguments.
# Half a deviation from the mean keeps products and norms from being zero.
_CONSTANTS: dict[str, Callable[..., torch.Tensor]] = {
    **dict.fromkeys(("rand", "randn", "rand_like", "randn_like"), lambda drawn, *_, **__: drawn.fill_(0.5)),
    **dict.fromkeys(("randint", "randint_like"), lambda drawn, *args, **kwargs: drawn.fill_(_middle(args, kwargs))),
    "normal": lambda drawn, mean=0, std=1, *_, **__: drawn.zero_() + mean + std / 2,
    "normal_": lambda drawn, _, mean=0, std=1, **__: drawn.fill_(mean + std / 2),
    "uniform_": lambda drawn, _, low=0, high=1, **__: drawn.fill_((low + high) / 2),
    "exponential_": lambda drawn, _, lambd=1, **__: drawn.fill_(1 / lambd),
    "bernoulli": lambda drawn, chance, p=None, **__: (chance if p is None else drawn.fill_(p)).round(),
    "bernoulli_": lambda drawn, _, p=0.5, **__: drawn.copy_(torch.as_tensor(p).round()),
    "multinomial": lambda drawn, weights, *_, **__: weights.argmax(-1, keepdim=True).expand_as(drawn).clone(),
    "poisson": lambda drawn, rate, *_, **__: rate.round(),
    "_standard_gamma": lambda drawn, shape, *_, **__: shape.clone(),
    "_sample_dirichlet": lambda drawn, alpha, *_, **__: alpha / alpha.sum(-1, keepdim=True),
    "gumbel_softmax": lambda drawn, logits, tau=1, dim=-1, **__: (logits / tau).softmax(dim),
    **dict.fromkeys(_DROPOUTS, lambda drawn, kept, *_, **__: kept),
}


class ConstantNoise(TorchFunctionMode):
    """Puts a typical value in place of each of torch's draws, so that a sample meets the same noise in any batch."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> object:
        drawn = func(*args, **(kwargs or {}))
        constant = _CONSTANTS.get(getattr(func, "__name__", ""))
        return drawn if constant is None else constant(drawn, *args, **(kwargs or {}))


class FreshNoise(TorchFunctionMode):
    """Gives each of torch's random draws a new seed, so that noise which a hook seeds itself shows as random.

    Such noise still meets other samples in other batches.
    """

    def __init__(self, seed: int, device: torch.device) -> None:
        super().__init__()
        self._seeds, self._device = itertools.count(seed << 20), device

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "").strip("_").removesuffix("_like") in _SAMPLING:
            kwargs = {name: value for name, value in kwargs.items() if name != "generator"}
            seed_all(next(self._seeds), self._device)
        return func(*args, **kwargs)


def with_fixed_noise(dataset: Any) -> object:
    """Return a copy of the data set in which a sample is augmented in the same way in each batch and run."""
    if getattr(type(dataset), "__getitem__", None) in (None, Dataset.__getitem__) or attributes_of(dataset) is None:
        return dataset
    if isinstance(dataset, torch.Tensor | list):
        return dataset

    def get(_: object, index: object) -> object:
        with random_state_kept(_CPU), torch._C.DisableTorchFunction():  # or a mode would seed each draw anew
            seed_all(zlib.crc32(repr(index).encode()), _CPU)
            return dataset[index]

    twin = copy.copy(dataset)
    twin.__class__ = type(type(dataset).__name__, (type(dataset),), {"__getitem__": get, "__getitems__": None})
    return twin
