import errno
import logging
import os
import signal
import subprocess
import sys
import warnings

import pytest

from manifest_common import CheckFailed, ToolError, UsageError
from manifest_common.disk.sizes import format_size, parse_size
from manifest_common.errors import require_extra
from manifest_common.terminal import command, console


def run(action, *args):
    return command.run(lambda args, prog_name: action(), "manifest-common", args)


def raising(error):
    def action():
        raise error

    return action


@pytest.mark.parametrize(
    ("error", "code", "line"),
    [
        (ToolError("two\nlines \x1b[2J"), 1, r"two lines \x1b[2J"),
        (UsageError("wrong"), 2, "wrong"),
        (CheckFailed("missed"), 3, "missed"),
        (OSError(errno.EACCES, "Permission denied", "f"), 1, "f: permission denied"),
        (KeyError("k"), 1, "unexpected KeyError: 'k' (--debug shows the traceback)"),
    ],
)
def test_an_error_is_one_line(capsys, error, code, line):
    assert run(raising(error)) == code
    assert capsys.readouterr() == ("", f"error: {line}\n")
    assert run(raising(error), "x", "--debug") == code
    assert "Traceback" in capsys.readouterr().err


def test_only_our_notices_reach_stderr(capsys):
    def action():
        warnings.warn("noise", stacklevel=1)
        logging.getLogger("dependency").warning("noise")
        console.note("100% done")
        console.warn("careful")

    assert run(action) == 0
    assert capsys.readouterr() == ("", "100% done\nwarning: careful\n")


def test_a_signal_unwinds_and_is_reported(capsys):
    before = signal.getsignal(signal.SIGTERM)
    assert run(lambda: signal.raise_signal(signal.SIGTERM)) == 143
    assert capsys.readouterr().err == "error: stopped by SIGTERM\n"
    assert signal.getsignal(signal.SIGTERM) == before


def test_a_closed_pipe_ends_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    script = "from manifest_common.cli import main; raise SystemExit(main(['--version']))"
    done = subprocess.run([sys.executable, "-c", script], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_missing_extra_names_its_install_command():
    require_extra("tool", "x", "this", "json")
    with pytest.raises(ToolError, match=r"this needs absent_module;.*packages/tool\[x\]"):
        require_extra("tool", "x", "this", "json", "absent_module")


def test_sizes():
    written = ["25MiB", "25 mb", "1.5G", "7", "7B"]
    assert list(map(parse_size, written)) == [26_214_400, 25_000_000, 1_500_000_000, 7, 7]
    assert [format_size(n) for n in (7, 26_214_400)] == ["7 B", "25.0 MiB"]
    for text in ("", "0", "-1", "1,5GB", "5 parsecs"):
        with pytest.raises(UsageError, match="not a size"):
            parse_size(text)


def test_tables_align_numbers_and_keep_text_as_text():
    table = console.format_table([("[red]a\n", 1200), ("b", 3)], ("name", "n"))
    assert table.splitlines() == ["name          n", "[red]a\\n  1,200", "b             3"]


FAILING = """
from manifest_common import CheckFailed
from manifest_common.terminal import command, console

def app(args, prog_name):
    console.warn("careful")
    console.print_report({}, str)
    raise CheckFailed("missed")

raise SystemExit(command.run(app, "manifest-common"))
"""


@pytest.mark.parametrize("unbuffered", ["1", ""])
@pytest.mark.parametrize("closed", [["stdout"], ["stderr"], ["stdout", "stderr"]])
def test_a_failed_check_is_exit_3_though_nobody_reads(closed, unbuffered):
    reader, writer = os.pipe()
    os.close(reader)
    env = os.environ | {"PYTHONUNBUFFERED": unbuffered}
    done = subprocess.run([sys.executable, "-c", FAILING], env=env, **dict.fromkeys(closed, writer))
    os.close(writer)
    assert done.returncode == 3
