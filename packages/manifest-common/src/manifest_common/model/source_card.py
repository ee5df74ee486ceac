"""What a model's own card says that must follow its weights: the licence and the languages."""

import re
from pathlib import Path
from typing import Any

from manifest_common.errors import ToolError

README = "README.md"
FRONT_MATTER = re.compile(r"\A\s*---[ \t]*\n(.*?\n)??---[ \t]*(?:\n|\Z)", re.DOTALL)
_KEYS = ("license", "license_name", "license_link", "language", "language_bcp47")
_MAX_CHARACTERS = 2**20  # a card with the scores of many benchmarks has a few hundred thousand
_TOP_LEVEL = re.compile(r"^(?=[^\s#-])", re.MULTILINE)
_IN_PROSE = re.compile(r"^\W{0,9}supported languages\W{1,9}([^.\n]{,400})", re.I | re.MULTILINE)


def read_card(path: Path) -> dict[str, list[str]]:
    """Those keys of the card's front matter, each as a list of texts. Empty without a card."""
    if not path.is_file():
        return {}
    import yaml

    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            found = FRONT_MATTER.match(text := file.read(_MAX_CHARACTERS))
        # Only these keys are parsed: the rest can take seconds, and its faults do not matter.
        entries = _TOP_LEVEL.split(found[1] or "") if found else []
        wanted = "".join(entry for entry in entries if entry.lstrip("\"'").startswith(_KEYS))
        data: Any = yaml.load(wanted, yaml.BaseLoader) or {}  # all texts: `no` is Norwegian
        values = {key: data[key] for key in _KEYS if key in data}
    except (yaml.YAMLError, RecursionError, TypeError):
        raise ToolError(f"the front matter of {path} is not valid YAML") from None
    if listed := _IN_PROSE.search(text):  # Granite's front matter has none
        values.setdefault("language", re.findall("[A-Z][a-z]+", listed[1]))
    lists = {key: value if isinstance(value, list) else [value] for key, value in values.items()}
    texts = {
        key: [v for v in value if isinstance(v, str) and v not in ("", "null", "~")]
        for key, value in lists.items()
    }
    return {key: value for key, value in texts.items() if value}
