"""Set-up checks each private name of Lightning and torchmetrics that the source uses."""

import ast
import inspect

import pytest
import torchmetrics
from support import NAMESPACE, ROOT, L, fit, logs

from lightning_logfix import LogFixError, LogFixWarning

PACKAGE = ROOT / "lightning_logfix"
LIST = PACKAGE / "_lightning" / "compat" / "private_names.py"
PYTHON_AND_TORCH = {"_asdict", "_getframe", "_make", "_replace", "_C", "_dynamo", "_set_grad_enabled", "_version"}
PYTHON_AND_TORCH |= {"_base", "_buffers", "_modules", "_index_sampler", "_exit", "_rank_not_in_group"}
PYTHON_AND_TORCH |= {"_c10d_functional", "_resolve_process_group", "_fields", "_get_default_store"}
OWN_OBJECTS = ("self", "super()", "callback")
OF_THE_CALLBACK = {"_options"}  # the command's subclasses take them from the script's LogFix
OPTIONAL = {"_define_metric", "_init_pid", "_telemetry_obj"}  # W&B's, used only where they exist
OPTIONAL |= {
    "_enable_compute_groups",
    "_groups",
    "_groups_checked",
}  # for one rule, whose failure is a warning


def attributes(path):
    return [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Attribute)]


def test_the_list_has_every_name_that_the_source_uses():
    apart = {"_known_faults", "_reduce"}  # programs that run without LogFix too; arithmetic on LogFix's own objects
    sources = [path for path in PACKAGE.rglob("*.py") if apart.isdisjoint(path.relative_to(PACKAGE).parts)]
    nodes = [node for path in sources for node in attributes(path)]
    own = {node.attr for node in nodes if ast.unparse(node.value) in ("self", "super()")}
    used = {n.attr for n in nodes if n.attr.startswith("_") and not n.attr.startswith("__")}
    foreign = {n.attr for n in nodes if n.attr in used and ast.unparse(n.value) not in OWN_OBJECTS}
    strings = [n.value for n in ast.walk(ast.parse(LIST.read_text())) if isinstance(n, ast.Constant)]
    listed = {part for text in strings if isinstance(text, str) for part in text.split(".")}
    assert {"_batches_that_stepped", "_update_count"} <= foreign and "_state" in own
    assert foreign - listed - PYTHON_AND_TORCH - OPTIONAL - OF_THE_CALLBACK == set()


def test_private_names_are_used_only_in_the_layers_that_adapt_a_library():
    homes = {"_lightning", "_torchmetrics", "_known_faults", "_reduce"}
    sources = [path for path in PACKAGE.rglob("*.py") if homes.isdisjoint(path.relative_to(PACKAGE).parts)]
    nodes = [n for path in sources for n in attributes(path) if ast.unparse(n.value) not in OWN_OBJECTS]
    private = {n.attr for n in nodes if n.attr.startswith("_") and not n.attr.startswith("__")}
    assert "_version" in private and private - PYTHON_AND_TORCH - OF_THE_CALLBACK == set()


def test_a_checkpoint_callback_without_a_private_name_is_refused_at_setup(lab):
    checkpoint = lab.checkpoint()
    trainer = lab.trainer(checkpoint)
    del checkpoint._last_global_step_saved
    with pytest.raises(LogFixError, match=r"ModelCheckpoint\._last_global_step_saved not found"):
        trainer.fit(lab.module(), [0])


def refusal(lab, *callbacks):
    with pytest.raises(LogFixError) as caught:
        fit(lab, logs(), 1, *callbacks)
    return str(caught.value)


def test_the_error_blames_torchmetrics_for_its_own_names(lab, monkeypatch):
    monkeypatch.setattr("lightning_logfix._lightning.compat.private_names._IN_METRIC", ("_renamed",))
    message = refusal(lab)
    assert f"torchmetrics {torchmetrics.__version__} differs" in message and NAMESPACE not in message


def test_only_an_unsupported_release_is_blamed(lab, monkeypatch):
    saver = type("Forgetful", (lab.callbacks.ModelCheckpoint,), {})()
    del saver._last_global_step_saved
    message = refusal(lab, saver)
    assert "Forgetful._last_global_step_saved not found" in message
    assert "is a supported release" in message and "Install Lightning" not in message
    monkeypatch.setattr("lightning_logfix._lightning.compat.release_check.NEWEST", (1, 9))
    assert f"{NAMESPACE} {L.__version__} differs" in refusal(lab, saver)


def test_the_error_names_a_changed_parameter_and_who_changed_it(lab, monkeypatch):
    log = inspect.unwrap(L.LightningModule.log)
    with monkeypatch.context() as patch:
        patch.setattr(log, "__defaults__", (True, *log.__defaults__[1:]))
        assert "`LightningModule.log` has other parameters (prog_bar)" in refusal(lab)
    monkeypatch.setattr(L.LightningModule, "log", lambda self, name, value, weight=1: None)
    message = refusal(lab)
    assert "(weight)" in message and __file__ in message and "release" not in message


def test_audit_mode_stands_aside_where_fix_mode_refuses(lab, monkeypatch):
    monkeypatch.setattr("lightning_logfix._lightning.compat.private_names._IN_METRIC", ("_renamed",))
    with pytest.warns(LogFixWarning, match=r"not audited.*Metric\._renamed not found"):
        fit(lab, logs(), [4], logfix={"mode": "audit"})
    assert lab.values("t") == [4]
    with pytest.raises(LogFixError, match="_renamed"):
        fit(lab, logs(), [4], logfix={"mode": "audit", "strict": True})
