"""The manual is true: its commands run, it names every command, and its links lead somewhere."""

import argparse
import re
import subprocess
import sys
from importlib import import_module
from importlib.metadata import version

import pytest
import typer
from shell import ROOT, TOOLS, sh
from swift_examples import compiled_examples

PAGES = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("packages/*/README.md")]
PAGES = sorted(page.relative_to(ROOT).as_posix() for page in PAGES)
FRAMEWORKS = {"numpy", "torch", "transformers", "coremltools", "huggingface_hub", "tokenizers"}


def read(page):
    return (ROOT / page).read_text("utf-8")


def shell_blocks(page):
    """Blocks marked `sh` are run. Installs and Mac-only commands are marked `console`."""
    return re.findall(r"^```sh\n(.*?)^```", read(page), re.MULTILINE | re.DOTALL)


def module(tool, name=""):
    return import_module(tool.replace("-", "_") + name)


def commands(tool):
    """Command name -> the help of each of its parameters, and its text after the options."""
    cli = module(tool, ".cli")
    if hasattr(cli, "app"):
        return {
            name: ({p.name: p.help for p in c.params}, c.epilog)
            for name, c in typer.main.get_command(cli.app).commands.items()
        }
    (group,) = (a for a in cli.parser()._actions if isinstance(a, argparse._SubParsersAction))
    return {
        name: ({a.dest: a.help for a in c._actions}, c.epilog) for name, c in group.choices.items()
    }


@pytest.mark.parametrize("page", [page for page in PAGES if shell_blocks(page)])
def test_documented_commands_run(page, world):
    before = set(world.iterdir())
    printed = sh("\n".join(shell_blocks(page)), world).stdout
    assert set(world.iterdir()) > before or (printed and "--dry-run" in shell_blocks(page)[-1])


@pytest.mark.parametrize("tool", TOOLS)
def test_every_command_flag_and_public_name_is_documented(tool):
    readme = read(f"packages/{tool}/README.md")
    for name, (helps, epilog) in commands(tool).items():
        assert f"{tool} {name}" in readme
        assert f"{tool} {name}" in epilog, "--help needs an example"
        assert [parameter for parameter, text in helps.items() if not text] == []
    reference = f"docs/reference/{tool}.md"
    words = set(re.findall(r"\w+", readme + (read(reference) if reference in PAGES else "")))
    package = module(tool)
    assert set(package.__all__) - words == set()
    assert all(hasattr(package, name) for name in package.__all__)


def test_the_guides_swift_is_compiled():
    assert compiled_examples(read("docs/guides/xcode.md")) == 3


@pytest.mark.parametrize("tool", TOOLS)
def test_a_readme_is_short(tool):
    assert len(read(f"packages/{tool}/README.md").split()) <= 1200


@pytest.mark.parametrize("tool", TOOLS)
def test_the_top_level_help_has_an_example(tool, tmp_path):
    example = re.search(rf"Examples:\n +{tool} (\w+)", sh(f"{tool} --help", tmp_path).stdout)
    assert example and example[1] in commands(tool)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", read(page), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize("tool", TOOLS)
def test_help_version_and_completion(tool, tmp_path):
    assert sh(f"{tool} --version", tmp_path).stdout == f"{tool} {version(tool)}\n"
    assert "--show-completion" in sh(f"{tool} --help", tmp_path).stdout
    script = (
        f"import sys; from {module(tool).__name__}.cli import main\n"
        f"names = {list(commands(tool))}\n"
        "codes = [main([name, flag]) for name in names for flag in ('--help', '--wrong')]\n"
        "assert set(codes) == {0, 2}, codes\n"
        f"assert not sys.modules.keys() & {FRAMEWORKS}, sys.modules.keys() & {FRAMEWORKS}"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-500:]
