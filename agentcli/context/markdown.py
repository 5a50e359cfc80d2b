"""The little that instruction files and skills need of Markdown: what is code, and where sections begin."""

import re

_CODE = re.compile(r"^[ \t]*(`{3,}+|~{3,}+)(?s:.*?)(?:^[ \t]*\1|\Z)|`[^`\n]*`|<!--(?s:.*?)(?:-->|\Z)", re.M)


def without_code(text: str) -> str:
    """Blanks out fenced blocks, code spans and comments. All else stays at its offset."""
    return _CODE.sub(lambda code: "`" * len(code[0]), text)


def sections(text: str) -> list[str]:
    """Splits a text before each heading."""
    starts = [each.start() for each in re.finditer(r"^#{1,6} ", without_code(text), re.M)]
    return [text[start:end] for start, end in zip([0, *starts], [*starts, len(text)], strict=True)]
