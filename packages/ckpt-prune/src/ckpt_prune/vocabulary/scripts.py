"""The Unicode script of each character, from the regular expressions of `tokenizers`."""

from collections.abc import Iterable

from tokenizers import Regex, normalizers

COMMON = "Common"  # digits, punctuation, symbols, emoji and combining marks
_OTHER = "Other"
_SCRIPTS = (
    "Latin", "Han", "Cyrillic", "Arabic", "Devanagari", "Hiragana", "Katakana", "Hangul", "Greek",
    "Hebrew", "Thai", "Bengali", "Tamil", "Telugu", "Gujarati", "Kannada", "Malayalam", "Gurmukhi",
    "Oriya", "Sinhala", "Myanmar", "Khmer", "Lao", "Tibetan", "Georgian", "Armenian", "Ethiopic",
    "Mongolian", "Bopomofo", "Thaana", "Syriac", "Tifinagh", "Nko", "Cherokee", "Coptic", "Yi",
    "Canadian_Aboriginal", "Ol_Chiki", "Meetei_Mayek", "Javanese", "Balinese", "Sundanese", "Adlam",
)  # fmt: skip
_CLASSES = {COMMON: r"\p{Common}\p{Inherited}", **{name: rf"\p{{{name}}}" for name in _SCRIPTS}}


def scripts_of(characters: Iterable[str]) -> dict[str, str]:
    """Each character's script. The rarest scripts count as one."""
    found = dict.fromkeys(characters, _OTHER)
    text = "".join(found)
    for name, members in _CLASSES.items():
        inside = normalizers.Replace(Regex(f"[^{members}]"), "").normalize_str(text)
        found |= dict.fromkeys(inside, name)
    return found
