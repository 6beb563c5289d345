"""The Lightning matrix, the distributed engines, and the two ends of the supported range.

Each release of the matrix is an overlay on the calling environment, so all share one torch. Each end has its own.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import nox
from packaging.requirements import Requirement

RELEASES = ["2.0", "2.1", "2.2", "2.3", "2.4", "2.5", "2.6"]
NAMESPACES = ["lightning.pytorch", "pytorch_lightning"]
# `import lightning` loads its app framework in 2.0.
APP = "arrow backoff beautifulsoup4 croniter<1.5 dateutils deepdiff<8 fastapi inquirer lightning-cloud"
APP += " python-multipart starsessions<2 traitlets uvicorn websocket-client websockets<13 rich<14"
# Lightning 2.0.0 sets no cap on these, and fails on today's.
OLDEST_NEEDS = ["lightning-cloud==0.5.31", "pydantic<2", "rich<14"]
DEEPSPEED = "deepspeed==0.20.4 einops hjson msgpack ninja py-cpuinfo"  # and pydantic, which `dev` brings
PYTEST = "-m", "pytest", "-q", "--numprocesses", "2", "--dist", "worksteal"
QUICK = "-m", "not slow"
CHECK_OUTPUT = {"silent": True, "stderr": None, "success_codes": [0, 1]}
ROOT = Path(__file__).parent
PROJECT = nox.project.load_toml(ROOT / "pyproject.toml")["project"]
RECORD = ROOT / "tests" / "fixtures" / "stock_faults.json"

nox.options.sessions = ["cases", "tests", "engines"]
nox.options.default_venv_backend = "none"


def python(session, *arguments, **options):
    return session.run(sys.executable, *arguments, external=True, **options)


def layer(session, name, requirements, env=None):
    """A folder with these packages, to put on the path."""
    folder = ROOT / ".nox" / "overlays" / name
    if not (folder / "complete").exists():
        python(session, "-m", "pip", "install", "--quiet", "--upgrade", "--target", str(folder), *requirements, env=env)
        (folder / "complete").touch()
    return folder


def overlay(session, release, namespace):
    """The environment variables that select the newest patch of a release. Delete .nox to look for newer ones."""
    layers = {release: ["--no-deps", f"lightning=={release}.*", f"pytorch-lightning=={release}.*"]}
    if RELEASES.index(release) < RELEASES.index("2.5"):
        layers["rich"] = ["--no-deps", "rich<14"]  # their Rich bar fails on newer ones
    if (release, namespace) == ("2.0", "lightning.pytorch"):
        layers["app"] = APP.split()
    folders = [layer(session, name, requirements) for name, requirements in layers.items()]
    return {
        "PYTHONPATH": os.pathsep.join(map(str, [*folders, ROOT / "tests" / "startup"])),
        "LOGFIX_TEST_NAMESPACE": namespace,
        "LOGFIX_COMPILE_CACHE": str(ROOT / ".nox" / "compile-cache"),
    }


def check(session, release, namespace):
    command = "-m", "lightning_logfix", "check", "--json", "--namespace", namespace
    result = passed(session, python(session, *command, env=overlay(session, release, namespace), **CHECK_OUTPUT))
    if not result["lightning"].startswith(f"{release}."):
        session.error(f"the overlay for {release} gave Lightning {result['lightning']}")
    return result


def passed(session, output):
    """The result that `check --json` printed. A skipped case fails the session too."""
    result = json.loads(output)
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
    python(session, *PYTEST, *session.posargs, env=overlay(session, release, namespace))


@nox.session
def engines(session):
    """The tests on FSDP, tensor parallelism, DeepSpeed and torchrun. `./run test` has all but DeepSpeed's."""
    on_cpu = {"DS_ACCELERATOR": "cpu", "DS_BUILD_OPS": "0"}
    folder = layer(session, "deepspeed", ["--no-deps", "--no-build-isolation", *DEEPSPEED.split()], on_cpu)
    env = {**on_cpu, "PYTHONPATH": os.pathsep.join(map(str, [folder, ROOT / "tests" / "startup"]))}
    python(session, "-c", "import deepspeed", env=env)  # or its tests would skip
    python(session, *PYTEST, "tests/engines", *session.posargs, env=env)


@nox.session
def table(session):
    """Record stock's answers on each release, and write docs/reference/versions.md from them."""
    from lightning_logfix._known_faults.versions import page, record

    recorded = record({release: check(session, release, "pytorch_lightning") for release in RELEASES})
    RECORD.write_text(json.dumps(recorded, indent=1) + "\n")
    (ROOT / "docs/reference/versions.md").write_text(page(recorded))


def create(session, folder, version, torch):
    """Make an environment with that Python and that torch."""
    if conda := next(filter(None, map(shutil.which, ["micromamba", "mamba", "conda"])), None):
        options = "--yes", "--quiet", "--prefix", str(folder), "--override-channels", "--channel", "conda-forge"
        packages = f"python={version}", f"pytorch={torch}=cpu_generic*", "pip"
        session.run(conda, "create", *options, *packages, external=True)
        return
    found = shutil.which(f"python{version}")
    # pyenv puts a shim on the PATH even for a version that is not selected.
    if not found or subprocess.run([found, "--version"], capture_output=True).returncode:
        session.skip(f"needs micromamba, mamba, conda or python{version} on the PATH")
    session.run(found, "-m", "venv", str(folder), external=True)
    session.run(str(folder / "bin" / "python"), "-m", "pip", "install", "--quiet", f"torch=={torch}", external=True)


def other_python(session, version, torch, pins=()):
    """A function that runs `python` in the session's own environment, which is kept until its requirements change."""
    folder = ROOT / ".nox" / session.name
    environment = {
        "PATH": os.pathsep.join([str(folder / "bin"), os.environ["PATH"]]),
        "PYTHONPATH": str(ROOT / "tests" / "startup"),
        "LOGFIX_COMPILE_CACHE": str(folder / "compile-cache"),
    }

    def run(*arguments, **options):
        return session.run(str(folder / "bin" / "python"), *arguments, env=environment, external=True, **options)

    stamp, wanted = folder / "complete", json.dumps([version, torch, pins, PROJECT])
    if not stamp.exists() or stamp.read_text() != wanted:
        shutil.rmtree(folder, ignore_errors=True)
        create(session, folder, version, torch)
        # conda-forge's 2.0.0 calls itself 2.0.0.post104, which `torch==2.0` would replace with a CUDA build.
        installed = run("-c", "import importlib.metadata as m; print(m.version('torch'))", silent=True).strip()
        run("-m", "pip", "install", "--quiet", f"torch=={installed}", *pins, "--editable", f"{ROOT}[test]")
        stamp.write_text(wanted)
    return run


def lower_bounds(session):
    """By name, the oldest release of each dependency that pyproject.toml admits."""
    bounds = {}
    for requirement in map(Requirement, PROJECT["dependencies"]):
        versions = [specifier.version for specifier in requirement.specifier if specifier.operator == ">="]
        if not versions:
            session.error(f"pyproject.toml gives {requirement.name} no lower bound")
        bounds[requirement.name] = versions[0]
    return bounds


@nox.session
def oldest(session):
    """The cases and the quick tests on the oldest Python and dependencies. Arguments choose other tests."""
    bounds = lower_bounds(session)
    torch = bounds.pop("torch")
    bounds["pytorch-lightning"] = bounds["lightning"]
    pins = [*(f"{name}=={bound}" for name, bound in bounds.items()), *OLDEST_NEEDS]
    run = other_python(session, PROJECT["requires-python"].removeprefix(">="), torch, pins)
    command = "-m", "lightning_logfix", "check", "--json", "--namespace", "lightning.pytorch"
    result = passed(session, run(*command, **CHECK_OUTPUT))
    (case,) = (case for case in result["cases"] if case["name"] == "A1")  # a fault of torch 2.0's compiler alone
    session.log(f"A1 on torch {result['torch']}: stock {case['stock']}, LogFix {case['logfix']}")
    if (case["stock"], case["logfix"]) != (0, 1):
        session.error("expected stock 0 and LogFix 1")
    run(*PYTEST, *(session.posargs or QUICK))
    if not session.posargs:  # these lean most on torch.distributed
        run(
            *PYTEST,
            "-m",
            "slow",
            "tests/sync/test_signal_handlers.py",
            "tests/sync/test_padding.py",
            "tests/sync/test_padding_outputs.py",
        )


@nox.session
def newest_python(session):
    """The quick tests on the newest Python. Arguments choose other tests."""
    other_python(session, "3.14", torch="2.10.0")(*PYTEST, *(session.posargs or QUICK))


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
