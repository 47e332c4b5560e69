"""The ways in which people and programs write that a value is missing."""

_FROM_PROGRAMS = (
    *("NA", "N/A", "n/a", "NaN", "nan", "null", "NULL", "<NA>", "NaT", "\\N", "?"),
    *("#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!"),
)
_FROM_PEOPLE = (
    *("na", "n/a", "n.a.", "n.a", "nan", "-nan", "null", "none", "nil", "missing", "unknown"),
    *("undefined", "-", "--", "---", "\u2013", "\u2014", ".", "..", "...", "??", "无", "缺失"),
)

CATEGORY_MISSING_WORDS = frozenset(_FROM_PROGRAMS)
"""Missing values among categories, where `None` or `unknown` is more likely an answer."""

MISSING_WORDS = CATEGORY_MISSING_WORDS | {
    spelling for word in _FROM_PEOPLE for spelling in (word, word.upper(), word.title())
}
"""Missing values among numbers or dates."""
