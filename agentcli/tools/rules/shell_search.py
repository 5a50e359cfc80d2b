"""Finds the commands in any bash, for deny rules: also in loops, in substitutions and in `sh -c`."""

import re
import shlex
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import dropwhile

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from agentcli.core.errors import ToolError
from agentcli.core.messages import encode
from agentcli.tools.rules.programs import SHELLS, WRAPPERS, program_name

UNKNOWN = "\0"  # in a word, stands for text that is only known when the line runs
_BASH = Language(tree_sitter_bash.language())
_CONTINUATION = re.compile(r"(#.*|\\\\)|\\\n")  # but not at the end of a comment, or after another backslash
_BRACES = re.compile(r"([^{}\s]*)\{([^{}\s,]*,[^{}\s]*)\}(\S*)")
_MAX_SECONDS = 1
_PIECE = 256  # bytes that the parser reads between two looks at the clock
_MAX_NESTING = 4  # of scripts that are the arguments of other commands


@lru_cache(maxsize=1)  # each deny rule asks about the same line
def all_commands(line: str) -> list[list[str]]:
    """Lists the words of each command that a line may run."""
    return [words for words in _commands(line, 0) if words]


def _commands(script: str, nesting: int) -> Iterator[list[str]]:
    if nesting > _MAX_NESTING:
        yield [UNKNOWN]
        return
    script = _CONTINUATION.sub(r"\1", script)  # the parser would split a word there
    root = _parse(encode(script))
    if root.has_error:
        yield from _guessed_commands(script)
    pending: list[tuple[Node, list[Node]]] = [(root, [])]
    while pending:
        node, redirections = pending.pop()
        redirections = [*redirections, *node.children_by_field_name("redirect")]
        inner_scripts = []
        if node.type == "command":
            yield (words := _words(node, redirections))
            inner_scripts = _scripts_given_to(words, redirections)
        elif node.type in ("declaration_command", "unset_command"):
            yield _text(node).split()
        elif node.type in ("word", "regex", "expansion") or _is_expanded_heredoc(node):
            inner_scripts = re.findall(r"(?<!\\)`([^`]*)`", _text(node))  # the parser misses these
        for inner in inner_scripts:
            yield from _commands(inner, nesting + 1)
        # The parser hangs a redirection on the whole list or pipeline, where bash gives it to the last command.
        heir = node.child_by_field_name("body")
        if node.type in ("list", "pipeline", "negated_command") and node.named_children:
            heir = node.named_children[-1]
        pending += [(child, redirections if child == heir else []) for child in node.named_children]


def _guessed_commands(script: str) -> Iterator[list[str]]:
    """Splits a script that the parser cannot read at each operator, as if nothing in it were quoted."""
    for part in re.split(r"[;&|(){}`\n]", re.sub(r"""['"\\]|\d*[<>]+&?\s*[^\s;&|()`]*""", "", script)):
        yield list(dropwhile(lambda word: "=" in word, part.split()))


def _parse(source: bytes) -> Node:
    """Parses within a time limit, because recovering from thousands of syntax errors takes quadratic time."""
    deadline: float | None = time.thread_time() + _MAX_SECONDS

    def read(offset: int, _: object) -> bytes:
        return b"" if deadline and time.thread_time() > deadline else source[offset : offset + _PIECE]

    tree = Parser(_BASH).parse(read)
    if deadline and time.thread_time() > deadline:
        raise ToolError(
            "this command is too intricate to check against the user's rules; write it more simply"
        )
    deadline = None  # the nodes read their text through the same function
    return tree.root_node


def _words(command: Node, redirections: list[Node]) -> list[str]:
    nodes = [*command.children_by_field_name("name"), *command.children_by_field_name("argument")]
    for redirection in redirections:  # in `git > out push`, the parser takes `push` for a second file
        nodes += redirection.children_by_field_name("destination")[1:]
        nodes += redirection.children_by_field_name("argument")
    words: list[str] = []
    end = -1
    for node in sorted(nodes, key=lambda node: node.start_byte):
        words.append((words.pop() if node.start_byte == end else "") + _literal(node))
        end = node.end_byte
    return [each for word in words for each in _without_braces(word)]


def _without_braces(word: str) -> list[str]:
    """Expands the first `{a,b}` of a short word."""
    match = len(word) < 1000 and _BRACES.fullmatch(word)
    return [match[1] + choice + match[3] for choice in match[2].split(",")] if match else [word]


def _literal(node: Node) -> str:
    match node.type:
        case "command_name" | "concatenation":
            return "".join(map(_literal, node.children))
        case "string" if any(part.type != "string_content" for part in node.named_children):
            parts = node.named_children
            return "".join(_text(part) if part.type == "string_content" else UNKNOWN for part in parts)
        case "word" | "number" | "string" | "raw_string":
            with suppress(ValueError):
                return " ".join(shlex.split(_text(node)))
    return UNKNOWN if node.is_named else _text(node)


def _scripts_given_to(words: list[str], redirections: list[Node]) -> list[str]:
    """Finds the scripts of `eval` and of a shell, whether they are arguments or its input."""
    names = list(map(program_name, words if words and program_name(words[0]) in WRAPPERS else words[:1]))
    if "eval" in names:
        scripts = [" ".join(words[names.index("eval") + 1 :])]
    elif SHELLS.isdisjoint(names):
        return []
    else:
        scripts = words[1:] if any(re.fullmatch(r"-\w*c\w*", word) for word in words) else []
        scripts = scripts[next((index for index, word in enumerate(scripts) if word.startswith("-")), 0) :]
        for part in (part for each in redirections for part in each.named_children):
            if part.type in ("heredoc_body", "string", "raw_string"):
                scripts.append(_text(part) if part.type == "heredoc_body" else _literal(part))
    return [script.replace(UNKNOWN, "${unknown}") for script in scripts]


def _is_expanded_heredoc(node: Node) -> bool:
    parts = node.parent.children if node.type == "heredoc_body" and node.parent else []
    return any(part.type == "heredoc_start" and not re.search(r"""['"\\]""", _text(part)) for part in parts)


def _text(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")


def leading_commands(line: str) -> list[list[str]]:
    """Lists in order the commands that a line begins with, up to the first choice, loop or change of PATH."""
    root = _parse(encode(_CONTINUATION.sub(r"\1", line)))
    commands, pending = [], [] if root.has_error else [root]
    while pending:
        node = pending.pop()
        if node.type == "redirected_statement":
            pending += node.children_by_field_name("body")
        elif node.type in ("program", "list", "pipeline", "negated_command"):
            if any(child.type == "||" for child in node.children):
                break
            pending += reversed(node.named_children)
        elif node.type != "comment" and re.search(r"\bPATH\+?=", _text(node)):
            break
        elif node.type == "command":
            commands.append(_words(node, []))
        elif node.type not in ("comment", "variable_assignment"):
            break
    return commands
