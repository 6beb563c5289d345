"""The Lightning matrix. Each release is an overlay on the calling environment, so all share one torch."""

import json
import os
import shutil
import sys
from pathlib import Path

import nox

RELEASES = ["2.0", "2.1", "2.2", "2.3", "2.4", "2.5", "2.6"]
NAMESPACES = ["lightning.pytorch", "pytorch_lightning"]
# `import lightning` loads its app framework in 2.0.
APP = "arrow backoff beautifulsoup4 croniter<1.5 dateutils deepdiff<8 fastapi inquirer lightning-cloud"
APP += " python-multipart starsessions<2 traitlets uvicorn websocket-client websockets<13 rich<14"
ROOT = Path(__file__).parent
RECORD = ROOT / "tests" / "fixtures" / "stock_faults.json"

nox.options.sessions = ["cases", "tests"]
nox.options.default_venv_backend = "none"


def python(session, *arguments, **options):
    return session.run(sys.executable, *arguments, external=True, **options)


def overlay(session, release, namespace):
    """The environment variables that select the newest patch of a release. Delete .nox to look for newer ones."""
    layers = {release: ["--no-deps", f"lightning=={release}.*", f"pytorch-lightning=={release}.*"]}
    if RELEASES.index(release) < RELEASES.index("2.5"):
        layers["rich"] = ["--no-deps", "rich<14"]  # their Rich bar fails on newer ones
    if (release, namespace) == ("2.0", "lightning.pytorch"):
        layers["app"] = APP.split()
    folders = [ROOT / ".nox" / "overlays" / name for name in layers]
    for folder, requirements in zip(folders, layers.values(), strict=True):
        if not (folder / "complete").exists():
            python(session, "-m", "pip", "install", "--quiet", "--upgrade", "--target", str(folder), *requirements)
            (folder / "complete").touch()
    return {
        "PYTHONPATH": os.pathsep.join(map(str, [*folders, ROOT / "tests" / "startup"])),
        "LOGFIX_TEST_NAMESPACE": namespace,
        "LOGFIX_COMPILE_CACHE": str(ROOT / ".nox" / "compile-cache"),
    }


def check(session, release, namespace):
    command = "-m", "lightning_logfix", "check", "--json", "--namespace", namespace
    environment = overlay(session, release, namespace)
    result = json.loads(python(session, *command, env=environment, silent=True, stderr=None, success_codes=[0, 1]))
    if not result["lightning"].startswith(f"{release}."):
        session.error(f"the overlay for {release} gave Lightning {result['lightning']}")
    if problems := [case for case in result["cases"] if case["status"] != "passed"]:
        session.error(
            "\n".join(f"{case['name']} {case['status']}: {case['logfix']} {case['reason']}" for case in problems)
        )
    return result


@nox.session
@nox.parametrize("namespace", NAMESPACES)
@nox.parametrize("release", RELEASES)
def cases(session, release, namespace):
    """LogFix is right in every case, and stock gives exactly the recorded answers."""
    recorded = json.loads(RECORD.read_text())["releases"][release]["stock"]
    found = {case["name"]: case["stock"] for case in check(session, release, namespace)["cases"]}
    if changed := [name for name in {**recorded, **found} if recorded.get(name) != found.get(name)]:
        lines = [f"{name}: recorded {recorded.get(name)}, now {found.get(name)}" for name in changed]
        session.error("\n".join(["Stock's answers changed. If that is right, run `nox -s table`.", *lines]))


@nox.session
@nox.parametrize("namespace", NAMESPACES)
@nox.parametrize("release", RELEASES)
def tests(session, release, namespace):
    """The whole test suite."""
    command = "-m", "pytest", "-q", "--numprocesses", "2", "--dist", "worksteal"
    python(session, *command, *session.posargs, env=overlay(session, release, namespace))


@nox.session
def table(session):
    """Record stock's answers on each release, and write docs/versions.md from them."""
    from lightning_logfix._regression.versions import page, record

    recorded = record({release: check(session, release, "pytorch_lightning") for release in RELEASES})
    RECORD.write_text(json.dumps(recorded, indent=1) + "\n")
    (ROOT / "docs" / "versions.md").write_text(page(recorded))


@nox.session(python="3.10", venv_backend="venv")
def old_torch(session):
    """Case A1 where it was reported: stock's 0 beside LogFix's 1. Downloads several GB."""
    pins = "torch==2.0.1 numpy<2 pytorch-lightning==2.0.4 torchmetrics==0.11.4 lightning-utilities==0.8.0 setuptools<81"
    session.install(*pins.split())
    session.install("--no-deps", ".")
    output = session.run("lightning-logfix", "check", "--json", "A1", silent=True, stderr=None)
    (case,) = json.loads(output)["cases"]
    session.log(f"A1: stock {case['stock']}, LogFix {case['logfix']}")
    if (case["stock"], case["logfix"]) != (0, 1):
        session.error("expected stock 0 and LogFix 1")


@nox.session
def package(session):
    """A built wheel, and the last commit by its git URL, work outside the checkout."""
    folder = ROOT / ".nox" / "package"
    shutil.rmtree(folder, ignore_errors=True)
    python(session, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", str(folder), str(ROOT))
    for name, source in (("wheel", str(next(folder.glob("*.whl")))), ("git", f"git+{ROOT.as_uri()}")):
        target = folder / name
        python(session, "-m", "pip", "install", "--quiet", "--no-deps", "--target", str(target), source)
        with session.chdir(target):  # `python -m` and `-c` import from here first
            python(session, "-c", "import lightning_logfix as p, os; assert os.getcwd() in p.__file__, p.__file__")
            python(session, "-m", "lightning_logfix", "check", "B1")
        if not (target / "lightning_logfix" / "py.typed").exists():
            session.error(f"the {name} install has no py.typed")
