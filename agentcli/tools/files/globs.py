"""Globs of paths, as the search tools and the scopes of instruction files take them."""

import re

from agentcli.core.errors import ToolError

_TOKEN = re.compile(r"(?<![^/{,])\*\*(?:/|$)|\*+|\[[!^]?+\]?+[^\]]*\]|\\?.", re.S)


def glob_regex(glob: str) -> str:
    """Translates a glob. As in .gitignore, one with no slash matches at any depth."""
    anywhere = "" if "/" in glob.rstrip("/") else "(?:.*/)?"
    glob = glob.removeprefix("./").removeprefix("/") + "**" * glob.endswith("/")
    wildcards = {"**/": "(?:.*/)?", "?": "[^/]"}
    pieces, depth = [], 0
    for found in _TOKEN.finditer(glob):
        token = found[0]
        if token == "{" or (token == "}" and depth):
            depth += 1 if token == "{" else -1
            pieces.append("(?:" if token == "{" else ")")
        elif token == "," and depth:
            pieces.append("|")
        elif token in wildcards:
            pieces.append(wildcards[token])
        elif token.startswith("*"):
            pieces.append(".*" if len(token) > 1 else "[^/]*")
        elif token.startswith("[") and len(token) > 1:
            # Web frameworks name folders like [id], so the brackets also match themselves.
            members = re.sub(r"^!", "^", token[1:-1]).replace("\\", "\\\\")
            pieces.append(f"(?:[{members}]|{re.escape(token)})")
        else:
            pieces.append(re.escape(token[-1]))
    if depth:
        raise ToolError("the glob has a { with no }")
    return anywhere + "".join(pieces)
