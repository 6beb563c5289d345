"""Generated programs against the oracle, against stock, and against themselves when cut and resumed."""

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from programs import programs
from support import RELEASE

pytestmark = pytest.mark.slow
seeded = settings(
    derandomize=True,
    phases=[Phase.generate, Phase.shrink],
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)


def close(points, tolerance=1e-12):
    return {tag: [(x, pytest.approx(value, rel=tolerance)) for x, value in found] for tag, found in points.items()}


@settings(seeded, max_examples=120)
@given(programs())
def test_logfix_writes_what_the_oracle_says(lab, program):
    assert program.run(lab) == close(program.expected())


@settings(seeded, max_examples=30)
@given(programs(like_stock=True))
def test_logfix_writes_what_stock_does_where_stock_is_right(lab, program):
    assert program.run(lab) == close(program.run(lab, logfix=False), 1e-6)


@settings(seeded, max_examples=80)
@given(programs(), st.integers(0, 100), st.booleans())
def test_a_run_cut_at_any_batch_resumes_to_the_uncut_numbers(lab, program, cut, by_crash):
    cut %= program.epochs * len(program.lengths) - 1
    path = lab.folder / "cut.ckpt"

    class Cutter(lab.callbacks.Checkpoint):
        def on_train_batch_start(self, trainer, *_):
            # Stock runs a batch's start hooks again after a crash in its step, so the crash comes after them.
            self.due = trainer.fit_loop.total_batch_idx == cut

        def on_before_backward(self, *_):
            if by_crash and self.due:
                raise InterruptedError

        def on_exception(self, trainer, *_):
            trainer.save_checkpoint(path)

    saver = Cutter() if by_crash else lab.checkpoint(every_n_train_steps=1)
    if by_crash:
        with pytest.raises(InterruptedError):
            program.run(lab, saver)
    else:
        program.run(lab, saver)
        saved = sorted(lab.folder.glob("[0-9]*.ckpt"), key=lambda file: int(file.stem))
        saved[cut % len(saved)].replace(path)
        for file in saved:
            file.unlink(missing_ok=True)
    resumed, uncut = program.run(lab, ckpt_path=path), program.expected()
    for site in program.sites:
        if site.on_epoch and (tag := site.tag("epoch")) in uncut:
            assert resumed[tag] == close(uncut)[tag][-len(resumed[tag]) :]
        # A crash writes the open window early, and before 2.5 a resume may step once more.
        if site.on_step and (tag := site.tag("step")) in resumed and not (by_crash and program.step_values == "mean"):
            assert resumed[tag] == close(uncut)[tag][-len(resumed[tag]) :], RELEASE
