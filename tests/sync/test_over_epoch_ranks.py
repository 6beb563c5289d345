"""`over_epoch` on real gloo ranks."""

import pytest
import torch
from support import StatefulBatches, needs_exact_loader_state
from torchmetrics import SumMetric

from lightning_logfix import LogFixError, over_epoch
from lightning_logfix._known_faults.lab import data

# The samples and the batch size: a short batch, a batch that is only the repeat, and a rank with nothing else.
SIZES = [(7, 2), (5, 2), (11, 3), (1, 4)]


def summary(x, names, classes=()):
    total = SumMetric()
    total.update(x)
    return {"sum": total.compute(), "names": len(names), "classes": len(classes)}


def scoring(self, batch, i):
    self.log("k", over_epoch(summary, batch, [str(x) for x in batch], classes=[0, 1]))


def gathering(self, batch, i):
    self.all_gather(batch)
    scoring(self, batch, i)


def numbers(trainer):
    return {name: value.item() for name, value in trainer.callback_metrics.items()}


def right(values):
    return {"k/sum": sum(values), "k/names": len(values), "k/classes": 2}


def padded(lab):
    seen = []
    for mode in ("fix", "audit"):
        for step in (scoring, gathering):
            for count, size in SIZES:
                trainer = lab.trainer(logfix={"mode": mode}, use_distributed_sampler=True)
                trainer.validate(lab.module(validation_step=step), data(range(1, count + 1), size), verbose=False)
                seen.append((numbers(trainer), [finding.rule for finding in lab.logfix.findings]))
    return seen


def test_the_samplers_repeat_counts_once(on_ranks):
    assert on_ranks(padded) == [[(right(range(1, count + 1)), []) for count, _ in SIZES] * 4] * 2


def uneven(lab):
    def only_last(self, batch, i):
        if lab.rank:
            scoring(self, batch, i)

    def drawing(self, batch, i):
        self.log("k", over_epoch(lambda x: torch.rand(()), batch))

    torch.manual_seed(lab.rank)
    seen = []
    for step, shares in ((scoring, ([1, 2, 3], [4])), (scoring, ([], [4, 5, 6])), (only_last, ([1], [4, 5, 6]))):
        module = lab.module(validation_step=step, allow_zero_length_dataloader_with_multiple_devices=True)
        (trainer := lab.trainer()).validate(module, data(shares[lab.rank], 2), verbose=False)
        seen.append(numbers(trainer))
    (trainer := lab.trainer()).validate(lab.module(validation_step=drawing), data(2), verbose=False)
    return seen, numbers(trainer)


def test_all_ranks_get_one_number_whatever_their_shares(on_ranks):
    first, second = on_ranks(uneven)
    assert first == second and first[0] == [right([1, 2, 3, 4]), right([4, 5, 6]), right([4, 5, 6])]


def failing(lab):
    values = [
        lambda x: over_epoch(len, x.expand(1, lab.rank + 1)),
        lambda x: over_epoch(len, [(lambda: 0) if lab.rank else 0]),
        lambda x: over_epoch(lambda x: 1 / (len(x) - 4), x),
        lambda x: over_epoch(lambda x: 1 / (1 - lab.rank), x),
    ]
    messages = []
    for mode in ("fix", "audit"):
        for value in values:
            step = lambda self, x, i, value=value: self.log("k", value(x), on_step=True)  # noqa: E731
            with pytest.raises(LogFixError, match="'k'") as raised:
                lab.trainer(logfix={"mode": mode}).validate(lab.module(validation_step=step), data(2), verbose=False)
            messages.append(str(raised.value))
    return messages


def test_one_ranks_error_is_raised_on_all(on_ranks):
    first, second = on_ranks(failing)
    causes = [
        "shape (1, 2) in another",
        "on rank 1, its arguments cannot be sent",
        ": `<lambda>` raised",
        "on rank 1, `",
    ]
    assert first == second and all(cause in message for cause, message in zip(causes * 2, first, strict=True))


def resumed(lab):
    def fit(*callbacks, path=None, **arguments):
        loader = StatefulBatches([x + 10 * lab.rank for x in range(5)], 2)
        lab.trainer(*callbacks, **arguments).fit(lab.module(training_step=scoring), loader, ckpt_path=path)
        return lab.values("k/sum")

    return [fit(lab.checkpoint(every_n_train_steps=1))] + [
        fit(path=lab.folder / f"{step}.ckpt", max_epochs=2) for step in (1, 3)
    ]


@needs_exact_loader_state
def test_a_resume_keeps_each_ranks_samples(on_ranks):
    assert on_ranks(resumed)[0] == [[70], [70, 70], [70, 70]]


def one_replica(lab):
    class SameBatches(lab.lightning.strategies.DDPStrategy):
        distributed_sampler_kwargs = property(lambda self: {"num_replicas": 1, "rank": 0})

    seen = []
    for mode in ("fix", "audit"):
        trainer = lab.trainer(logfix={"mode": mode}, strategy=SameBatches())
        trainer.validate(lab.module(validation_step=scoring), data([1, 2, 3], 2), verbose=False)
        seen.append(numbers(trainer))
    return seen


def test_ranks_that_share_their_batches_count_once(on_ranks):
    assert on_ranks(one_replica) == [[right([1, 2, 3])] * 2] * 2
