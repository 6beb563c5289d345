"""Refuses a loss with several elements, with an error that names the user's line."""

from torch import Tensor

from lightning_logfix._capture import location
from lightning_logfix._capture.convert import not_scalar


def check_loss(module: object, loss: object) -> None:
    """Refuse a non-scalar loss before autograd does, with the user's line."""
    if isinstance(loss, Tensor) and loss.numel() != 1:
        place = location.first_return(module, "training_step")
        where = f" ({place})" if place else ""
        raise ValueError(
            f"The loss returned from `training_step`{where}: {not_scalar(loss.shape, 'return loss.mean()')}"
        )
