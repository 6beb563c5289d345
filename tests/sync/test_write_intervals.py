"""Each rank writes its own step values by its own `log_every_n_steps`, and the synced ones by rank 0's."""

from support import fit, logs

STEPS = 6


def both(self, batch, i):
    self.log("own", batch.mean())
    self.log("synced", batch.mean(), sync_dist=True)


def values(rank):
    return [10 * rank + i for i in range(STEPS)]


def points(offset, *steps):
    return [(step, offset + step) for step in steps]


def unsynced_key(lab):
    seen = []
    for logfix in (False, {"mode": "audit"}, {"mode": "fix"}):
        fit(lab, logs(), values(lab.rank), log_every_n_steps=[2, 50][lab.rank], logfix=logfix)
        seen.append(lab.points("t"))
    return seen


def test_ranks_may_differ_in_their_interval(on_ranks):
    zero, one = on_ranks(unsynced_key)
    assert zero == [points(0, 1, 3, 5)] * 3
    assert one == [[], [], points(10, 5)]  # fix mode always writes the last step


def synced_key(lab):
    seen = {}
    for intervals in ((2, 3), (3, 1), (2, 0), (0, 2), (0, 0)):
        fit(lab, both, values(lab.rank), log_every_n_steps=intervals[lab.rank])
        seen[intervals] = lab.points("own"), lab.points("synced")
    return seen


def test_synced_keys_go_by_the_interval_of_rank_zero(on_ranks):
    due = {0: (), 1: range(STEPS), 2: (1, 3, 5), 3: (2, 5)}
    for rank, seen in enumerate(on_ranks(synced_key)):
        assert seen == {pair: (points(10 * rank, *due[pair[rank]]), points(5, *due[pair[0]])) for pair in seen}


def changed_in_mid_run(lab):
    seen = {}
    for change in ((0, 3, 1), (1, 3, 1), (0, 0, 2), (0, 2, 0)):
        rank, before, after = change

        def start(self, batch, i, rank=rank, after=after):
            if lab.rank == rank and self.global_step == 3:
                self.trainer.log_every_n_steps = after

        fit(lab, both, STEPS, module={"on_train_batch_start": start}, log_every_n_steps=before, max_epochs=2)
        seen[change] = [x for x, _ in lab.points("own")], [x for x, _ in lab.points("synced") if x >= STEPS]
    return seen


def test_an_interval_may_change_on_one_rank_in_mid_run(on_ranks):
    """A rank's own values follow at once. The others have heard of the change by the next epoch."""
    zero, one = on_ranks(changed_in_mid_run)
    assert zero == {
        (0, 3, 1): ([*range(2, 12)], [*range(6, 12)]),
        (1, 3, 1): ([2, 5, 8, 11], [8, 11]),
        (0, 0, 2): ([3, 5, 7, 9, 11], [7, 9, 11]),
        (0, 2, 0): ([1], []),
    }
    assert one == {
        (0, 3, 1): ([2, 5, 8, 11], [*range(6, 12)]),
        (1, 3, 1): ([*range(2, 12)], [8, 11]),
        (0, 0, 2): ([], [7, 9, 11]),
        (0, 2, 0): ([1, 3, 5, 7, 9, 11], []),
    }
