"""The command line: `check` and `explain`."""

import argparse
import itertools
import json
import sys
from collections.abc import Sequence
from typing import Any

from lightning_logfix._lightning import namespace
from lightning_logfix._patching import inventory


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="lightning-logfix")
    commands = parser.add_subparsers(required=True, dest="command")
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
    arguments = parser.parse_args(argv)
    return arguments.action(arguments, commands.choices[arguments.command])


def _check(arguments: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
    from lightning_logfix._regression import runner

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
