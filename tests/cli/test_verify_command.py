"""`lightning-logfix verify`: what it finds in a script, and its exit status."""

import json

import pytest
from command import FIT, MEAN, RIGHT_RMSE, RMSE, files, found, logfix, python, script, verify
from support import NAMESPACE

from lightning_logfix.__main__ import main

pytestmark = pytest.mark.slow
WRONG_RMSE = ("batch-dependent-value", "error")


def test_mistake_is_measured_annotated_and_fails(tmp_path):
    (tmp_path / "train.py").write_text(source := script(f"{MEAN}\n{RMSE}"))
    done = logfix(tmp_path, "verify", "train.py", GITHUB_ACTIONS="true", GITHUB_WORKSPACE=str(tmp_path))
    line = source[: source.index(RMSE)].count("\n") + 1
    assert done.returncode == 1
    assert f"::error file=train.py,line={line}" in done.stdout
    assert f"correct {RIGHT_RMSE:.4}" in done.stdout and "2 keys checked, 0 unchecked, 1 finding" in done.stdout


def test_words_after_the_script_are_its_own_and_its_output_stays_out_of_the_json(tmp_path):
    top = "import sys\nprint('hello')\nassert (__name__, sys.argv[1:]) == ('__main__', ['--fix', '--samples', 'x'])"
    (tmp_path / "package").mkdir()
    (tmp_path / "package" / "train.py").write_text(script(top=top, samples=100))
    done = logfix(tmp_path, "verify", "--json", "--samples", "20", "-m", "package.train", "--fix", "--samples", "x")
    assert (done.returncode, json.loads(done.stdout)["verdicts"]) == (0, {"mean": "stable"})
    assert "hello" in done.stderr and "a subset of 20 of 100 samples" in done.stderr


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("print('nothing')", "without calling a Trainer's `fit`"),
        ("import no_such_package", "no_such_package"),
        (script(step="pass"), "logs no epoch value"),
        (script(step="raise KeyError('mine')"), "mine"),
        (script(step='self.log("f1", 0.0 * x.mean())'), "--checkpoint"),
    ],
    ids=["no Trainer", "import", "no key", "a hook fails", "the same in every batch"],
)
def test_nothing_checked_is_status_2_with_the_cause(tmp_path, source, cause):
    status, report = verify(tmp_path, source)
    assert status == 2 and cause in report["error"]


def test_checkpoint_gives_the_weights_that_show_a_mistake(tmp_path):
    save = "model = Model()\ntrainer = L.Trainer(max_epochs=1)\ntrainer.fit(model, data, data)\n"
    save += "model.weight.data += 1\ntrainer.save_checkpoint('trained.ckpt')"
    source = script(f"x = x - batch\n{RMSE}", save)
    (tmp_path / "train.py").write_text(source)
    python(tmp_path, "train.py")
    status, report = verify(tmp_path, source, "--checkpoint", "trained.ckpt")
    assert (status, report["findings"][0]["correct"]) == (1, pytest.approx(RIGHT_RMSE))


def test_script_for_a_cluster_runs_here_with_its_own_collectives_and_sampler(tmp_path):
    methods = """
    def val_dataloader(self):
        return DataLoader(data.dataset, 4, sampler=torch.utils.data.DistributedSampler(data.dataset, shuffle=False))
    """
    main = "L.Trainer(accelerator='gpu', devices=8, num_nodes=2, precision='16-mixed').fit(Model(), data)"
    source = script(f"torch.distributed.all_reduce(x)\n{RMSE}", main, methods=methods)
    status, report = verify(tmp_path, source, SLURM_NTASKS="16", SLURM_JOB_NAME="job", CUDA_VISIBLE_DEVICES="")
    assert (status, found(report)) == (1, {WRONG_RMSE})
    assert "devices=8" in report["notes"][0] and "on the CPU" in report["notes"][0]


def test_ranks_show_a_score_of_one_ranks_share(tmp_path):
    methods = """
    def on_validation_epoch_start(self):
        self.seen = []

    def on_validation_epoch_end(self):
        self.log("spread", torch.cat(self.seen).std(), sync_dist=True)
    """
    main = "L.Trainer(devices=4, strategy='ddp').fit(Model(), data, data)"
    status, report = verify(tmp_path, script("self.seen.append(x)", main, methods=methods), "--ranks", "2")
    assert (status, report["verdicts"]) == (1, {"spread": "unstable"})


@pytest.mark.parametrize("without_both", ["1 // 0", "float('nan')"])
def test_score_that_needs_late_samples_is_no_false_alarm(tmp_path, without_both):
    methods = f"""
    seen = []

    def on_validation_epoch_end(self):
        x = torch.cat(self.seen)
        self.log("gap", x[x > 40].mean() - x[x <= 40].mean() if x.max() > 40 else {without_both})
        self.seen.clear()
    """
    main = "L.Trainer(num_sanity_val_steps=0).fit(Model(), data, data)"
    status, report = verify(tmp_path, script("self.seen.append(x)", main, methods=methods, samples=80))
    assert (status, report["verdicts"], report["findings"]) == (0, {"gap": "stable"}, [])


def test_hidden_trainer_and_a_first_call_that_is_a_test(tmp_path):
    main = "class Hidden(L.Trainer):\n    def go(self):\n        return self.test(Model(), data)\nHidden().go()"
    status, report = verify(tmp_path, script(RMSE, main, methods="test_step = validation_step\n"))
    assert (status, found(report)) == (1, {WRONG_RMSE})


def test_project_file_and_comments_silence_findings(tmp_path):
    (tmp_path / "pyproject.toml").write_text('[tool.logfix]\nignore = ["batch-dependent-value:error"]\n')
    other = 'self.log("other", x.square().mean().sqrt())  # logfix: ignore[batch-dependent-value]'
    assert verify(tmp_path, script(f"{RMSE}\n{other}"))[0] == 0
    (tmp_path / "pyproject.toml").write_text('[tool.logfix]\nignor = ["x"]\n')
    status, report = verify(tmp_path, script())
    assert status == 2 and "ignor" in report["error"]


def test_no_trace_is_left_and_the_script_never_goes_on(tmp_path):
    top = f"""
    import atexit, logging, os, pathlib, shutil
    from {NAMESPACE}.callbacks import ModelCheckpoint
    from {NAMESPACE}.loggers import CSVLogger, TensorBoardLogger

    shutil.rmtree("logs")
    os.system("rm -rf checkpoints")
    logging.basicConfig(filename="train.log", filemode="w")
    logging.error("starts")
    os.makedirs("prepared/data")
    pathlib.Path("prepared/data/rows").write_text("1")
    assert pathlib.Path("prepared/data/rows").read_text() == "1"
    atexit.register(pathlib.Path("result").unlink)
    """
    main = """
    loggers = [CSVLogger("logs", version=0), TensorBoardLogger("logs")]
    loggers[1].experiment.add_text("settings", "none")
    best = ModelCheckpoint("checkpoints", "best", monitor="mean", save_last=True)
    try:
        L.Trainer(logger=loggers, callbacks=[best]).fit(Model(), data, data)
    finally:
        print("has gone on")
        open("result", "w").write("untrained")
    """
    methods = "def on_validation_epoch_end(self):\n    torch.save(self.state_dict(), 'checkpoints/best.ckpt')\n"
    for name in ("logs/lightning_logs/version_0/metrics.csv", "checkpoints/best.ckpt", "train.log", "result"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("real")
    (tmp_path / "train.py").write_text(script(main=main, top=top, methods=methods))
    (tmp_path / "temporary").mkdir()
    before = files(tmp_path)
    done = logfix(tmp_path, "verify", "train.py", TMPDIR=str(tmp_path / "temporary"), PYTHONDONTWRITEBYTECODE="")
    assert (done.returncode, files(tmp_path)) == (0, before), done.stderr
    assert "has gone on" not in done.stdout + done.stderr


def test_no_tracker_starts_a_run(tmp_path):
    pytest.importorskip("wandb"), pytest.importorskip("mlflow")
    top = "import mlflow, wandb\nwandb.init(mode='offline')\nmlflow.set_tracking_uri('file:runs')\nmlflow.start_run()"
    loggers = "[L.loggers.WandbLogger(offline=True), L.loggers.MLFlowLogger(save_dir='runs')]"
    main = f"run = {loggers}[0].experiment\nrun.config.update({{'a': 1}})\nopen(run.name, 'w')\n{FIT}"
    (tmp_path / "train.py").write_text(script(f"{MEAN}\nwandb.log({{'a': 1}})", main, top))
    before = files(tmp_path)
    done = logfix(tmp_path, "verify", "train.py")
    assert (done.returncode, files(tmp_path)) == (0, before), done.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["verify"], "name the script"),
        (["verify", "missing.py"], "no script 'missing.py'"),
        (["verify", "--diff", "--json", __file__], "pass one of them"),
        (["verify", "--samples", "1", __file__], "--samples 2 or more"),
        (["verify", "--checkpoint", "none.ckpt", __file__], "no checkpoint 'none.ckpt'"),
        (["rescore", "missing", __file__], "no .ckpt file in 'missing'"),
    ],
)
def test_bad_command_line_is_status_2(capsys, words, message):
    with pytest.raises(SystemExit, match="2"):
        main(words)
    assert message in capsys.readouterr().err


def test_tuner_runs_first_and_a_short_schedule_is_not_overrun(tmp_path):
    main = f"""
    class Scheduled(Model):
        lr, batch_size = 0.1, 4

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=len(data))
            return [optimizer], [{{"scheduler": scheduler, "interval": "step"}}]

    model, trainer = Scheduled(), L.Trainer(max_epochs=1)
    from {NAMESPACE}.tuner import Tuner
    Tuner(trainer).lr_find(model, data, num_training=3, update_attr=False)
    assert Tuner(trainer).scale_batch_size(model) == 4
    trainer.fit(model, data, data)
    """
    status, report = verify(tmp_path, script(main=main, samples=28))
    assert (status, report["verdicts"]) == (0, {"mean": "stable"})


def test_stage_without_data_is_named(tmp_path):
    methods = "def test_step(self, batch, batch_idx):\n    self.log('test_mean', batch.mean())\n"
    status, report = verify(tmp_path, script(RMSE, "L.Trainer().test(Model(), data)", methods=methods))
    assert (status, report["verdicts"]) == (0, {"test_mean": "stable"})
    assert "The validate stage was not checked" in report["notes"][0]


def test_trainer_in_a_process_that_the_script_starts_does_not_run(tmp_path):
    (tmp_path / "worker.py").write_text(script())
    status, report = verify(tmp_path, "import subprocess, sys\nsubprocess.run([sys.executable, 'worker.py'])")
    assert (status, sorted(path.name for path in tmp_path.iterdir())) == (2, ["train.py", "worker.py"])
    assert "in its own process" in report["error"]
