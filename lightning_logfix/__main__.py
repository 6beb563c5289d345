"""The command line: `verify`, `rescore`, `check` and `explain`."""

import argparse
import itertools
import json
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any

from lightning_logfix._command.subprocess_protocol import Request
from lightning_logfix._lightning import namespace
from lightning_logfix._patch_tools import inventory


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="lightning-logfix")
    commands = parser.add_subparsers(required=True, dest="command")
    _add_script_commands(commands)
    check = commands.add_parser("check", help="run the known faults on this Lightning, with and without LogFix")
    check.add_argument("names", nargs="*", help="cases to run, such as B1 or 'C*' (default: all)")
    check.add_argument("--json", action="store_true", help="print the results as JSON")
    check.add_argument("--namespace", choices=namespace.NAMES, help="default: the first that is installed")
    check.set_defaults(action=_check)
    explain = commands.add_parser("explain", help="describe an audit rule")
    explain.add_argument("rule", nargs="?", help="default: list them all")
    explain.add_argument("--markdown", action="store_true", help="print the page of all rules")
    explain.add_argument("--patches", action="store_true", help="print the page of all that LogFix patches")
    explain.set_defaults(action=_explain)
    own, script = _split(list(sys.argv[1:] if argv is None else argv))
    arguments = parser.parse_args(own, argparse.Namespace(script=script))
    try:
        return arguments.action(arguments, commands.choices[arguments.command])
    except KeyboardInterrupt:
        return 130


def _add_script_commands(commands: Any) -> None:
    script = "{script.py | -m module} [its arguments ...]"
    verify = commands.add_parser(
        "verify",
        help="find, prove and repair a script's logging mistakes",
        usage=f"%(prog)s [options] {script}",
        allow_abbrev=False,
    )
    verify.add_argument("--samples", type=int, help="of each dataloader (default: up to 512, as time allows)")
    verify.add_argument("--ranks", type=int, default=1, help="also evaluate on this many CPU processes")
    verify.add_argument("--checkpoint", help="measure with this file's weights")
    verify.add_argument("--json", action="store_true", help="print only the report, as JSON")
    edits = verify.add_mutually_exclusive_group()
    edits.add_argument("--diff", action="store_true", help="print only a patch, for `git apply`")
    edits.add_argument(
        "--fix", action="store_true", help="edit the files, and keep what a second run shows to be right"
    )
    verify.set_defaults(action=_verify)
    rescore = commands.add_parser(
        "rescore",
        help="score a folder's checkpoints again",
        usage=f"%(prog)s [options] folder {script}",
        allow_abbrev=False,
    )
    rescore.add_argument("folder", help="its .ckpt files are scored, also in the folders below it")
    rescore.add_argument("--stage", choices=("validate", "test"), default="validate")
    rescore.add_argument("--json", action="store_true", help="print only the scores, as JSON")
    rescore.set_defaults(action=_rescore)


def _split(words: list[str]) -> tuple[list[str], list[str]]:
    """Return the command's own words, and those from the script on, which are the script's."""
    positions = {"verify": 0, "rescore": 1}.get(words[0] if words else "")
    for at in range(1, len(words)) if positions is not None else ():
        word, is_value = words[at], words[at - 1] in ("--samples", "--ranks", "--checkpoint", "--stage")
        if not is_value and (word in ("-m", "--") or not (word.startswith("-") or positions)):
            return words[:at], words[at + (word == "--") :]
        positions = positions and positions - (not (is_value or word.startswith("-")))
    return words, []


def _request(arguments: argparse.Namespace, parser: argparse.ArgumentParser, **given: Any) -> Request:
    is_module = arguments.script[:1] == ["-m"]
    if not (words := arguments.script[is_module:]):
        parser.error("name the script, as in `train.py` or `-m package.module`")
    if not (is_module or os.path.exists(words[0])):
        parser.error(f"there is no script {words[0]!r}")
    for name in ("SIGTERM", "SIGHUP"):  # as Ctrl-C does, they take an edit on trial back
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) == signal.SIG_DFL:
            signal.signal(getattr(signal, name), signal.default_int_handler)
    return Request(arguments.command, words[0], words[1:], is_module, **given)


def _verify(arguments: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
    from lightning_logfix._command.verify_command import verify_script

    if arguments.diff and arguments.json:
        parser.error("--diff and --json both take standard output: pass one of them")
    if arguments.ranks < 1 or (arguments.samples is not None and arguments.samples < 2):
        parser.error("--ranks must be 1 or more, and --samples 2 or more")
    if (checkpoint := arguments.checkpoint) is not None and not os.path.isfile(checkpoint):
        parser.error(f"there is no checkpoint {checkpoint!r}")
    samples = dict.fromkeys(("train", "validate", "test") if arguments.samples else (), arguments.samples)
    request = _request(
        arguments,
        parser,
        samples=samples,
        ranks=arguments.ranks,
        checkpoint=checkpoint and os.path.realpath(checkpoint),
    )
    return verify_script(request, arguments.json, arguments.diff, arguments.fix)


def _rescore(arguments: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
    from lightning_logfix._command.rescore_command import checkpoints_in, rescore_checkpoints

    if not (checkpoints := checkpoints_in(arguments.folder)):
        parser.error(f"there is no .ckpt file in {arguments.folder!r}")
    request = _request(
        arguments, parser, checkpoints={path: os.path.realpath(path) for path in checkpoints}, stage=arguments.stage
    )
    return rescore_checkpoints(request, arguments.json)


def _check(arguments: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
    from lightning_logfix._known_faults import runner

    name = arguments.namespace or namespace.preferred().name
    if name not in namespace.installed():
        parser.error(f"{name} is not installed, or cannot be imported")
    try:
        cases = runner.select(arguments.names)
    except ValueError as error:
        parser.error(str(error))
    done = itertools.count(1)

    def progress(case: dict[str, Any]) -> None:
        sys.stderr.write(f"[{next(done)}/{len(cases)}] {case['name']} {case['status']}: {case['description']}\n")

    result = runner.check(cases, name, progress)
    print(json.dumps(result, indent=2) if arguments.json else runner.table(result))
    return int(any(case["status"] == "failed" for case in result["cases"]))


def _explain(arguments: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
    from lightning_logfix._audit import rule_pages
    from lightning_logfix._audit.rules import RULES, unknown_rule

    if arguments.markdown:
        print(rule_pages.page())
    elif arguments.patches:
        print(inventory.page())
    elif arguments.rule is None:
        print("\n".join(f"{name:27}{rule_pages.summary(rule)}" for name, rule in sorted(RULES.items()) if rule.modes))
    elif arguments.rule in RULES:
        print(rule_pages.explanation(RULES[arguments.rule]))
    else:
        parser.error(unknown_rule(arguments.rule))
    return 0


if __name__ == "__main__":
    sys.exit(main())
