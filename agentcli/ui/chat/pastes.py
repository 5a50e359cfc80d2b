"""What a paste becomes in the input line: long text folds to a label, and a dragged-in image becomes its `@path`."""

import os
import re
import shlex
from contextlib import suppress
from urllib.parse import unquote

MAX_DROP = 4096  # characters
_MAX_LINES, _MAX_LENGTH = 5, 1000
_LABEL = re.compile(r"\[pasted #\d+: [\d,]+ \w+\]")
_IMAGE = re.compile(r'/[^"\n]*\.(png|jpe?g|gif|webp)', re.I)
_FILE_URL = re.compile(r"file://[^/]*(/.*)")


class Pastes:
    """Keeps the text behind each label until the chat ends, so that a label can be cut and put back."""

    def __init__(self) -> None:
        self._texts: dict[str, str] = {}

    def fold(self, text: str) -> str:
        """Returns a label for a long text, and a short one as it is."""
        lines = text.rstrip("\n").count("\n") + 1
        is_command = lines == 1 and text.startswith(("!", "/"))  # what will run must stay in sight
        if is_command or (lines <= _MAX_LINES and len(text) <= _MAX_LENGTH):
            return text
        size = f"{lines:,} lines" if lines > 1 else f"{len(text):,} characters"
        self._texts[label := f"[pasted #{len(self._texts) + 1}: {size}]"] = text
        return label

    def unfold(self, text: str) -> str:
        return _LABEL.sub(lambda label: self._texts.get(label[0], label[0]), text)

    def label_ending(self, text: str) -> str:
        """Returns the label that the text ends in, or ""."""
        return next((label for label in self._texts if text.endswith(label)), "")


def image_mentions(dropped: str) -> str:
    """Returns `@path` for each file, if the text is nothing but the paths of images. Otherwise it returns ""."""
    if len(dropped) > MAX_DROP:
        return ""
    # Terminals give a dragged file's path bare, quoted, with backslashes, or as a URL.
    readings = [dropped.strip().split("\n")]
    with suppress(ValueError):
        readings.append(shlex.split(dropped))
    for words in readings:
        paths = [unquote(url[1]) if (url := _FILE_URL.fullmatch(word)) else word for word in words]
        if all(_IMAGE.fullmatch(path) and os.path.isfile(path) for path in paths):
            return "".join(f'@"{path}" ' if re.search(r"\s", path) else f"@{path} " for path in paths)
    return ""
