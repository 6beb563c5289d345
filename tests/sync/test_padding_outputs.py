"""The outputs that a module collects or gathers at the epoch's end are stock's, though the repeat does not run."""

from collections import defaultdict

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.nn
from pytest import approx
from test_padding import STOCK_METHODS, TWO_AND_THREE, Pair, evaluate, functional, keeping, mean, rules, squares
from torch.distributed import all_gather, all_gather_object
from torchmetrics import CatMetric, MeanMetric

from lightning_logfix._known_faults.lab import data


def into_list(gather):
    def run(self, outputs):
        parts = [torch.zeros_like(outputs) for _ in range(dist.get_world_size())]
        gather(parts, outputs)
        return torch.stack(parts)

    return run


def into_tensor(self, outputs):
    whole = outputs.new_zeros(dist.get_world_size() * len(outputs), *outputs.shape[1:])
    dist.all_gather_into_tensor(whole, outputs)
    return whole


def of_objects(pack, unpack, gather=lambda parts, own: dist.all_gather_object(parts, own)):
    def run(self, outputs):
        parts = [pack(outputs)] * dist.get_world_size()
        gather(parts, pack(outputs))
        return torch.stack([torch.as_tensor(unpack(part)) for part in parts])

    return run


def on_last(parts):
    return parts if dist.get_rank() == dist.get_world_size() - 1 else None


GATHERS = {
    "module": lambda self, outputs: self.all_gather(outputs),
    "module, flat": lambda self, outputs: self.all_gather(outputs.flatten()),
    "module, time-major": lambda self, outputs: self.all_gather(outputs.T.contiguous()),
    "module, dict": lambda self, outputs: self.all_gather({"a": outputs, "b": outputs.new_ones(())})["a"],
    "module, numbers": lambda self, outputs: torch.stack(self.all_gather(outputs[:, 0].tolist())),
    "module, rows": lambda self, outputs: torch.stack(self.all_gather(list(outputs))),
    "imported by name": into_list(all_gather),
    "async": into_list(lambda parts, own: dist.all_gather(parts, own, async_op=True).wait()),
    "to one rank": into_list(lambda parts, own: dist.gather(own, on_last(parts), dist.get_world_size() - 1)),
    "coalesced": into_list(lambda parts, own: dist.all_gather_coalesced([[part] for part in parts], [own])),
    "into a tensor": into_tensor,
    "autograd": lambda self, outputs: torch.stack(torch.distributed.nn.all_gather(outputs)),
    "functional": lambda self, outputs: functional.all_gather_tensor(outputs, 0, dist.group.WORLD) + 0,
    "list": of_objects(torch.Tensor.tolist, list),
    "objects, imported by name": of_objects(torch.Tensor.tolist, list, all_gather_object),
    "tensor in a dict": of_objects(lambda outputs: {"a": outputs}, lambda part: part["a"]),
    "array": of_objects(torch.Tensor.numpy, np.array),
    "objects to one rank": of_objects(
        torch.Tensor.tolist, list, lambda parts, own: dist.gather_object(own, on_last(parts), dist.get_world_size() - 1)
    ),
}
if torch.__version__ < "2.1":  # its gloo has neither
    del GATHERS["functional"], GATHERS["into a tensor"]


def gathers(lab):
    def end(self):
        self.gathered = {name: gather(self, torch.cat(self.outputs)).tolist() for name, gather in GATHERS.items()}
        if on_last(True) is None:
            del self.gathered["to one rank"], self.gathered["objects to one rank"]

    seen = []
    for count, batch_size in ((135, 16), (19, 4), (17, 4), (7, 8)):
        modules = [lab.module(validation_step=keeping, on_validation_epoch_end=end, outputs=[]) for _ in range(2)]
        evaluate(lab, modules[0], data(squares(count), batch_size), False)
        assert evaluate(lab, modules[1], data(squares(count), batch_size)) == {"v": mean(count)}
        after_the_run = [module.all_gather(torch.cat(module.outputs)).tolist() for module in modules]
        seen += [name for name, stock in modules[0].gathered.items() if modules[1].gathered[name] != stock]
        assert after_the_run[0] == after_the_run[1] and rules(lab) == []
    if lab.rank == 0:  # alone, while gathers are still evened out
        module = lab.module(
            validation_step=keeping, on_validation_epoch_end=lambda m: m.all_gather(m.outputs), outputs=[]
        )
        assert evaluate(lab, module, data(squares(7), 4), strategy="auto", devices=1) == {"v": mean(7)}
    for _ in range(64):
        modules[1].all_gather(torch.ones(()))
    assert dict(vars(dist.ProcessGroup)) == STOCK_METHODS
    assert all(cell.cell_contents is all_gather_object.__wrapped__ for cell in all_gather_object.__closure__)
    return seen


@TWO_AND_THREE
def test_gathers_at_the_end_give_what_stock_gives(on_ranks, ranks):
    assert on_ranks(gathers, ranks) == [[]] * ranks


def gathered_scores(lab):
    def step(self, batch, i):
        keeping(self, batch, i)
        self.mean.update(batch)

    def end(self):
        self.log("m", self.mean.compute())
        self.log("score", self.all_gather(torch.cat(self.outputs))[..., 0].mean())
        self.outputs.clear()

    def end_with_objects(self):
        parts, lengths = [None] * lab.ranks, [0] * (5 - 3 * lab.rank)
        dist.all_gather_object(parts, lengths)
        self.log("lengths", float(sum(map(len, parts))))

    seen = []
    for hook, batch_size in ((end, 4), (end, 2), (end_with_objects, 4)):
        module = lab.module(validation_step=step, on_validation_epoch_end=hook, outputs=[], mean=MeanMetric())
        seen.append((evaluate(lab, module, data([10, 0, 0, 0, 0], batch_size)), rules(lab)))
    return seen


def test_a_score_of_gathered_outputs_is_stocks_and_is_a_finding(on_ranks):
    twice = {"v": 2, "m": 2, "score": approx(20 / 6)}, [("padded-samples", "score")]
    *scored, (others, _) = on_ranks(gathered_scores)[0]
    assert (scored, others) == ([twice, twice], {"v": 2, "lengths": 7})


KEPT = {
    "tensors": lambda outputs, batch: outputs.append(batch),
    "numbers": lambda outputs, batch: outputs.extend(batch.tolist()),
    "names": lambda outputs, batch: outputs.append([f"image {value}" for value in batch]),
    "arrays": lambda outputs, batch: outputs.append(batch.numpy()),
    "tokens": lambda outputs, batch: outputs.extend(batch.repeat_interleave(3).tolist()),
    "time-major": lambda outputs, batch: outputs.append(batch.expand(7, -1) + 0),
    "dicts": lambda outputs, batch: outputs.append({"x": batch, "n": "name", "table": torch.eye(4)}),
    "pairs": lambda outputs, batch: outputs.append(Pair(batch, -batch)),
    "rows": lambda outputs, batch: outputs.extend({"x": value} for value in batch),
}


def kept_outputs(lab):
    def step(self, batch, i, dataloader_idx):
        for name, keep in KEPT.items():
            keep(self.outputs[name], batch)
        self.by_loader[dataloader_idx].append(batch)
        self.log("v", batch.mean())

    seen = []
    for count, batch_size in ((19, 4), (19, 5), (19, 8), (19, 16), (13, 3)):
        kept = []
        for logfix in (False, True):
            module = lab.module(validation_step=step, outputs=defaultdict(list), by_loader=[[], []])
            values = evaluate(lab, module, [data(squares(n), batch_size) for n in (count, count + 4)], logfix)
            kept.append({name: repr(outputs) for name, outputs in (*module.outputs.items(), ("", module.by_loader))})
        assert values == {"v/dataloader_idx_0": mean(count), "v/dataloader_idx_1": mean(count + 4)}
        seen += [(name, count, batch_size) for name in kept[0] if kept[0][name] != kept[1][name]]
    return seen


@TWO_AND_THREE
def test_the_lists_that_a_module_collects_are_stocks(on_ranks, ranks):
    assert on_ranks(kept_outputs, ranks) == [[]] * ranks


def unfit_outputs(lab):
    def step(self, batch, i):
        self.ids += batch.tolist()
        self.padded.append(torch.zeros(len(batch), 5 + i))

    module = lab.module(validation_step=step, ids=[], padded=[])
    evaluate(lab, module, data(13, 4))
    return len(module.ids), sum(map(len, module.padded))


def test_lists_still_match_each_other_if_one_cannot_take_the_repeat(on_ranks):
    assert on_ranks(unfit_outputs) == [(7, 7), (6, 6)]


def paired(lab):
    def step(self, batch, i):
        self.predictions(-batch)
        if self.keeps:
            self.targets.append(batch)
        if self.gathers:
            self.all_gather(batch)

    def end(self):
        predictions = self.predictions.compute()
        targets = self.all_gather(torch.cat(self.targets)).flatten() if self.keeps else -predictions
        self.log_dict({"error": (predictions + targets).abs().sum(), "samples": float(len(predictions))})

    def run(count, batch_size, **flags):
        hooks = {"validation_step": step, "on_validation_epoch_end": end}
        module = lab.module(**hooks, predictions=CatMetric(), targets=[], **{"keeps": True, "gathers": False, **flags})
        return evaluate(lab, module, data(squares(count), batch_size))

    return [run(19, 4), run(19, 3), run(19, 1), run(19, 4, gathers=True), run(19, 4, keeps=False)]


@TWO_AND_THREE
def test_a_cat_metric_beside_a_list_is_as_long_as_that(on_ranks, ranks):
    padded = 19 + -19 % ranks
    assert on_ranks(paired, ranks)[0] == [{"error": 0, "samples": count} for count in [padded] * 4 + [19]]
