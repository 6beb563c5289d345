"""Shows whether a step divides by a fixed batch size, by putting the batch's true size in its place."""

from collections.abc import Callable, Mapping, Sequence

from torch.overrides import TorchFunctionMode

from lightning_logfix._utils.access_paths import attributes_of

_DIVISIONS = {"div", "divide", "true_divide", "truediv", "itruediv"}


class TrueBatchSize(TorchFunctionMode):
    """Puts the size of the running batch in place of the user's batch size, in divisions and in settings."""

    def __init__(self, sizes: Mapping[int, int], owners: Sequence[object]) -> None:
        super().__init__()
        self._sizes = sizes
        own = [(attributes_of(owner) or {}) for owner in owners]
        for settings in (*own, *(attributes.get("_hparams") for attributes in own)):  # the caller puts them back
            for name, value in list(settings.items()) if isinstance(settings, dict) else ():
                if str(name).endswith(("batch_size", "bs")) and type(value) is int and value in sizes:
                    settings[name] = sizes[value]  # type: ignore[index]

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        name = getattr(func, "__name__", "").strip("_")
        if name in _DIVISIONS and len(args) == 2 and isinstance(args[1], int | float):
            args = args[0], self._sizes.get(args[1], args[1])  # type: ignore[arg-type]
        return func(*args, **(kwargs or {}))
