"""The `manifest-common` command. It uses argparse, since this package keeps to the stdlib."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from manifest_common.artifacts.verification import Verification, verify
from manifest_common.manifest import CheckFailed
from manifest_common.terminal import command
from manifest_common.terminal.console import format_check, format_table, print_report

_COMPLETIONS = {
    "bash": "complete -o default -W 'verify --json --debug --help --version' manifest-common",
    "zsh": "_manifest_common() { _arguments --json --debug --help --version '1:command:(verify)' "
    "'2:path:_files' }; compdef _manifest_common manifest-common",
    "fish": "complete -c manifest-common -a verify -l json -l debug -l help -l version",
}


def parser() -> argparse.ArgumentParser:
    example = "manifest-common verify bundle"
    settings = command.app_settings("Check an artifact against its manifest.", example)
    top = argparse.ArgumentParser(
        "manifest-common",
        description=settings["help"],
        epilog=settings["epilog"].lstrip("\b\n"),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    top.add_argument("--show-completion", choices=_COMPLETIONS, help="print a completion script")
    summary = "re-hash an artifact against its manifest, and show its lineage"
    check = top.add_subparsers(dest="command").add_parser(
        "verify",
        help=summary,
        description=summary,
        epilog=command.examples(example).lstrip("\b\n"),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    check.add_argument("path", metavar="PATH", help="an artifact, its manifest, or - for a pipe")
    check.add_argument("--json", action="store_true", help="print JSON on a terminal too")
    return top


def _table(result: Verification) -> str:
    def short(name: str) -> str:
        return name.removeprefix(f"{Path.cwd()}/")

    steps = [
        (
            "  " * step.depth + step.role,
            f"{step.status}, read as edited" if step.edited else step.status,
            step.tool,
            short(step.name),
        )
        for step in result.lineage
    ]
    checks = {
        (
            short(step.name),
            check.name,
            "passed" if check.passed else "FAILED",
            format_check(check),
        ): None
        for step in result.lineage
        for check in step.checks
    }
    totals = [("total", short(step.name), step.tool, step.summary) for step in result.totals]
    lineage = format_table(steps, ("what", "hash", "written by", "where"))
    return "\n\n".join(filter(None, (format_table(totals), lineage, format_table(checks))))


def _app(args: list[str], prog_name: str) -> None:
    top = parser()
    options = top.parse_args(args)
    if options.show_completion:
        print(_COMPLETIONS[options.show_completion])
    elif options.command:
        result = verify(options.path)
        report = {"totals": result.totals, "lineage": result.lineage}
        print_report(report, lambda: _table(result), options.json)
        if failed := [check.name for check in result.manifest.checks if not check.passed]:
            raise CheckFailed(
                f"{options.path} is intact, but failed the check of {', '.join(failed)}"
            )
    else:
        top.error("give a command: verify")


def main(argv: Sequence[str] | None = None) -> int:
    return command.run(_app, "manifest-common", argv)
