"""The little logic that the plain data has: names, axes, the history, and the ranks' table of keys."""

import pytest
from plain_keys import key

from lightning_logfix._types import epoch_history
from lightning_logfix._types.keys import Location
from lightning_logfix._types.keys_across_ranks import KeyTable
from lightning_logfix._types.values import plain
from lightning_logfix._types.x_per_key import Axes


def test_the_dataloader_suffix_follows_step_and_epoch():
    both = key("v", on_step=True, loader=1)
    assert (both.step_tag, both.epoch_tag) == ("v_step/dataloader_idx_1", "v_epoch/dataloader_idx_1")


def test_a_location_may_have_a_drive_letter():
    location = Location(r"C:\project\model.py:12")
    assert (location.file, location.line) == (r"C:\project\model.py", 12)


def test_an_integer_becomes_a_float_unless_that_would_round_it():
    assert (type(plain(3)), plain(2**53 + 1)) == (float, 2**53 + 1)


@pytest.mark.parametrize(("gap", "x"), [(0, 10), (1, 11)])
def test_a_tag_never_goes_back_on_the_step_axis(gap, x):
    axes = Axes()
    axes.on_steps(["ahead"], 10)
    assert axes.on_steps(["ahead", "new"], 4, gap) == {x: ["ahead"], 4: ["new"]}


@pytest.mark.parametrize(
    ("epoch", "owner", "x"), [(4, "validation", 4), (3, "training", 3), (3, "validation", None), (2, "training", None)]
)
def test_an_epoch_may_be_written_again_only_by_the_same_loop(epoch, owner, x):
    axes = Axes()
    axes.on_epochs("t", 3, "training", in_fit=True)
    assert axes.on_epochs("t", epoch, owner, in_fit=True) == x


@pytest.mark.parametrize(("replace", "points"), [(True, [(0, 5, 2)]), (False, [(0, 5, 1), (0, 5, 2)])])
def test_history_has_both_names_and_may_replace_a_point(replace, points):
    recorded = {}
    for number in (1, 2):
        epoch_history.record(recorded, {key(on_step=True): number}, 0, 5, replace)
    assert recorded == {"t": points, "t_epoch": points}


def test_keys_match_by_name_whatever_their_order():
    table = KeyTable(rank=1)
    table.add(key("b"))
    table.agree([[key("a", reduction="max"), key("b")], [key("b"), key("a", reduction="max")]])
    assert ([agreed.name for agreed in table.agreed.values()], table.conflicts) == (["a", "b"], {})


def test_a_conflict_names_both_ranks_even_across_exchanges():
    table = KeyTable()
    table.agree([[], [], [key(reduction="sum")]])
    table.agree([[], [key(reduction="max")], []])
    [account] = table.conflicts.values()
    assert "rank 2 logs it with reduce_fx='sum'" in account
    assert "rank 1 with reduce_fx='max'" in account


@pytest.mark.parametrize(("rank", "members"), [(0, [0, 1]), (3, [2, 3]), (4, [4])])
def test_a_rank_merges_with_its_own_group(rank, members):
    table, low, high = KeyTable(rank), key(group=[0, 1]), key(group=[2, 3])
    table.agree([[low], [low], [high], [high], []])
    assert list(table.members(table[low.id], world_size=5)) == members
