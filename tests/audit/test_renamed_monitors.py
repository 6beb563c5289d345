"""The number of validation dataloaders changes after the first epoch. The losses are 8, 6, 2 and 4."""

import pytest
from user_script import indented, mode, run  # noqa: F401

pytestmark = pytest.mark.usefixtures("mode")

SCRIPT = """
main, extra = data([0]), data([100])

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch, i):
        return self.weight * 1

    def validation_step(self, batch, i, dataloader_idx=0):
        self.log("loss", batch.mean() + [8, 6, 2, 4][self.current_epoch], {arguments})

    def val_dataloader(self):
        return [{later}] if self.current_epoch else [{first}]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)

{hooks}

saver = ModelCheckpoint("saved", "{{epoch}}", monitor={name!r})
stopper = EarlyStopping(monitor={name!r}, patience=9)
trainer = lab.trainer(saver, stopper, max_epochs=4, reload_dataloaders_every_n_epochs=1, num_sanity_val_steps=1)
trainer.fit(Model(), data(1))
"""


def script(first, later, name="loss", hooks="", arguments=""):
    return SCRIPT.format(first=first, later=later, name=name, hooks=indented(hooks, 1), arguments=arguments)


def best(lab, source, **names):
    return float(run(lab, source, **names)["saver"].best_model_score)


@pytest.mark.parametrize(
    "source",
    [
        script("main", "main, extra"),
        script("main, extra", "main", "loss/dataloader_idx_0"),
        script("main, extra", "main", "loss_epoch/dataloader_idx_0", arguments="on_step=True"),
    ],
    ids=["more", "fewer", "forked"],
)
def test_it_is_one_finding_and_the_fix_mends_it(lab, source):
    assert best(lab, source) == 8
    (finding,) = lab.logfix.findings
    assert (finding.rule, finding.logged, finding.correct) == ("renamed-monitor", 8, 2)
    assert "epoch 0 for the best, not epoch 2" in finding.message
    argument = "add_dataloader_idx=dataloader_idx != 0"
    assert argument in finding.fix
    fixed = source.replace("current_epoch], ", f"current_epoch], {argument}, ").replace("/dataloader_idx_0", "")
    fixed = fixed.replace("max_epochs=4", "max_epochs=4, logfix={'mode': 'fix'}")
    assert (best(lab, fixed), lab.logfix.findings) == (2, [])


@pytest.mark.parametrize(
    ("source", "correct"),
    [(script("main", "extra, main"), 2), (script("extra, main", "extra", "loss/dataloader_idx_1"), None)],
    ids=["moved", "gone"],
)
def test_the_key_is_followed_by_its_data_set(lab, source, correct):
    run(lab, source)
    (finding,) = lab.logfix.findings
    assert (finding.rule, finding.logged, finding.correct, finding.fix[0]) == ("renamed-monitor", 8, correct, "#")


BY_HAND = """
def on_validation_epoch_end(self):
    metrics = self.trainer.callback_metrics
    if self.current_epoch:
        {}
"""


@pytest.mark.parametrize(
    "source",
    [
        script("main", "main"),
        script("main, extra", "main, extra, extra", "loss/dataloader_idx_0"),
        script("main", "main, extra", hooks=BY_HAND.format("metrics['loss'] = metrics['loss/dataloader_idx_0']")),
    ],
    ids=["same", "two-to-three", "renewed-by-hand"],
)
def test_a_name_that_stays_fresh(lab, source):
    assert (best(lab, source), lab.logfix.findings) == (2, [])


def test_a_key_that_is_only_logged_too_rarely_is_left_to_stale_monitor(lab):
    run(lab, script("main", "main, extra").replace('self.log("loss"', 'self.current_epoch or self.log("loss"'))
    assert [finding.rule for finding in lab.logfix.findings] == ["stale-monitor"]
