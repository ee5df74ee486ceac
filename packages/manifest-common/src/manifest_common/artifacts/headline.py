"""The total as the headline of a bundle's README, which each step that writes the bundle renews."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from manifest_common.terminal.console import format_total

_LABEL = b"**Total loss:** "
_TITLE_AND_HEADLINE = re.compile(rb"(# .*\n\s*)?(?:%b.*\s*)?" % re.escape(_LABEL))


def write_headline(readme: Path, total: Mapping[str, Any] | None) -> None:
    """Put `results.total` below the title, in place of an earlier one."""
    line = _LABEL + format_total(total).encode(errors="replace") + b"\n\n"
    text = readme.read_bytes()
    readme.write_bytes(_TITLE_AND_HEADLINE.sub(lambda old: (old[1] or b"") + line, text, count=1))
