"""Renders a question for the user, and reads their reply."""

import asyncio
import json
import os
import re
import termios
from contextlib import suppress

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from agentcli.core.diffstat import FileStat
from agentcli.core.questions import Answer, Question
from agentcli.ui.highlight import Highlighter
from agentcli.ui.inline import dim, wrap
from agentcli.ui.patch import file_lines
from agentcli.ui.sanitize import one_line, strip_controls
from agentcli.ui.screen import Screen, screen_rows

# The "no" of "no need to" is part of the reason.
_LEADING_NO = re.compile(r"\A(?:no?[,.:;!]*\Z|n\s+|no?[,.:;!]+\s*)", re.I)
_OR_REASON = "or type what to do instead"
_ROOM_TO_TYPE = 8
_POLL_SECONDS = 0.05  # asyncio cannot watch /dev/tty on macOS, where kqueue does not support it
_LONG_PREVIEW_ROWS = 15  # the top of a longer preview may have scrolled away


def details(question: Question, width: int) -> list[Text]:
    """Renders the whole request, behind a bar so that it cannot be mistaken for agentcli's own text."""
    if question.kind == "confirm":
        lines = wrap(Text.assemble(("? ", "bold magenta"), strip_controls(question.preview)), width)
        for number, option in enumerate(question.options, 1):
            lines.append(Text.assemble((f"{number:>3} ", "bold"), one_line(option)))
            lines[-1].truncate(width - 1, overflow="ellipsis")
        return lines
    text, syntax = question.body
    source = strip_controls(text.removesuffix("\n").replace("\r", "␍")).split("\n")
    body = screen_rows(Highlighter(syntax).highlight(source), width - 2)
    name = one_line(question.tool_name)
    length_note = Text.assemble((f"That was {len(body):,} lines.", "bold"))
    return [
        *wrap(
            Text.assemble(("? ", "bold magenta"), (name, "bold"), f" {strip_controls(question.title)}"), width
        ),
        *(Text.assemble(("│ ", "magenta"), row) for row in body),
        *([length_note] if len(body) > _LONG_PREVIEW_ROWS else []),
        *file_lines(_edited_files(question)),
    ]


def choices(question: Question, width: int) -> list[Text]:
    if question.is_about_check:
        menu = {"y": "yes, it counts", "n": "no", "": _OR_REASON}
    elif question.kind == "approval":
        menu = {"y": "yes", "n": "no"}
        menu |= {"a": "always, until exit"} if question.offers_always else {}
        menu |= {"y": "yes, for this thread"} if question.new_hosts else {}
        menu |= {"y": "yes, to this host"} if question.is_about_host else {}
        menu[""] = _OR_REASON
    elif question.wants_message:
        menu = {"text": "your answer"} | ({"a number": "that option"} if question.options else {})
    elif question.options:
        menu = {f"1-{count}" if (count := len(question.options)) > 1 else "1": "to choose"}
        menu |= {"": f"or type {text}"} if (text := question.args.get("text")) else {}
    elif question.kind == "confirm":
        menu = {"y": "yes", "n": "no"}
    else:
        menu = {"y": "yes", "n": "no", "text or JSON": "that value"}
    lines = _side_by_side([_choice(keys, meaning) for keys, meaning in menu.items()], width)
    if question.is_about_host:  # a plain yes already takes the rules until exit
        lines += wrap(_choice("p", "save ", _rules(question), " for this project"), width)
    elif question.rules:
        until_exit = _choice("r", "allow ", _rules(question), " until exit")
        lines += _side_by_side([until_exit, _choice("p", "save that for this project")], width)
    return lines


def answered(question: Question, answer: Answer) -> str:
    """Says in one line of plain text how a question was answered."""
    name = _name(question)
    if question.wants_message and answer.approved:
        return f"Answered: {one_line(str(answer.data), 200)}"
    if question.kind != "approval":
        return "Answered." if answer.approved else "Declined."
    if not answer.approved:
        return f"Refused {name}: {one_line(answer.reason, 60)}" if answer.reason else f"Refused {name}."
    if question.leaves_sandbox or question.rules:  # a stored answer has its rules only if it took them
        answer = question.narrowed(answer)
    if answer.always:
        tools = dict.fromkeys(one_line(str(each.get("toolName")), 30) for each in question.edits)
        return f"Allowed {' and '.join(tools) or name} until exit."
    if answer.remember == "project" and question.rules:
        return f"Allowed {_rules(question)} for this project."
    if question.rules and (answer.remember or question.is_about_host):
        return f"Allowed {_rules(question)} until exit."
    if question.edits:
        return f"Allowed {name}."
    if question.new_hosts:
        return f"Allowed {name}{question.purpose}."
    return f"Allowed {name} once{', outside the sandbox' if question.leaves_sandbox else ''}."


def prompt(question: Question, width: int) -> str:
    """The line on which the user answers. It names the file or command, whose first mention may have scrolled away."""
    if question.kind != "approval":
        return "Answer: "
    start = f"Allow {_name(question)}? "
    subject, note = question.subject, ""
    if question.edits:  # their folders and counts are just above
        subject = ", ".join(os.path.basename(each.path) for each in _edited_files(question))
    elif (lines := subject.strip().count("\n") + 1) > 1:
        note = f" ({lines:,} lines)"
    elif question.syntax == "diff" and not question.is_about_check:
        hunks = question.preview.partition("\n@@")[2]
        note = " +{} -{}".format(hunks.count("\n+"), hunks.count("\n-"))
    room = width - cell_len(f"{start}{note} › ") - _ROOM_TO_TYPE
    return f"{start}{_shortened(subject, max(room, 12))}{note} › "


def parse_reply(question: Question, reply: str) -> Answer | None:
    """Parses a reply. Returns None if it is no answer. At an approval, other text refuses, and is the reason."""
    reply = reply.strip()
    if question.wants_message:
        return Answer(data=reply) if reply else None
    if question.options:
        if reply in map(str, range(1, len(question.options) + 1)):
            return Answer(data=int(reply) - 1)
        takes_text = question.args.get("text") and len(reply) > 1 and not reply.isdigit()
        return Answer(data=reply) if takes_text else None
    if reply.lower() in ("y", "yes"):
        return Answer()
    if question.kind == "confirm":
        return Answer(approved=False) if reply.lower() in ("n", "no") else None
    if question.kind == "input":
        if reply.lower() in ("n", "no"):
            return Answer(approved=False)
        return Answer(data=_json_or_text(reply)) if reply else None
    if question.offers_always and reply.lower() in ("a", "always") and not question.is_about_check:
        return Answer(always=True)
    if question.rules and reply.lower() in ("r", "p"):
        return Answer(remember="run" if reply.lower() == "r" else "project")
    if reply.lower() == "always" or (len(reply) < 2 and reply.lower() != "n"):
        return None  # a slip of the finger, or a choice that this question does not offer
    return Answer(approved=False, reason=_LEADING_NO.sub("", reply))


async def ask_on_terminal(question: Question) -> Answer | None:
    """Asks on the controlling terminal, even when stdin and stdout are redirected."""
    with open(os.ctermid(), "w", encoding="utf-8", errors="replace") as terminal:
        screen = Screen(terminal)
        screen.write("\n" + screen.render(details(question, screen.size[0])))
        if answer := await read_answer(question, screen):
            screen.write(screen.render(wrap(dim(answered(question, answer)), screen.size[0])))
        return answer


async def read_answer(question: Question, screen: Screen) -> Answer | None:
    """Lists the choices, and reads lines until one is an answer. Ctrl-D denies, or postpones a job's question."""
    screen.write(screen.render(choices(question, screen.size[0])))
    keyboard = os.open(os.ctermid(), os.O_RDONLY | os.O_NONBLOCK)
    reply = ""
    try:
        while True:
            termios.tcflush(keyboard, termios.TCIFLUSH)  # keys typed before the prompt must not answer it
            screen.write(prompt(question, screen.size[0]))
            reply = await _read_line(keyboard)
            if not reply:
                return None if question.task_id else Answer(approved=False)
            if answer := parse_reply(question, reply):
                return answer
    finally:
        os.close(keyboard)
        if not reply.endswith("\n"):
            screen.write("\n")


def _name(question: Question) -> str:
    return f"{len(question.edits)} edits" if question.edits else one_line(question.tool_name, 30)


def _edited_files(question: Question) -> list[FileStat]:
    files: dict[str, FileStat] = {}
    for edit in question.edits:
        stat = files.setdefault(edit["path"], FileStat(edit["path"]))
        stat.added += edit["added"]
        stat.removed += edit["removed"]
    return list(files.values())


def _choice(keys: str, meaning: str, rules: str = "", ending: str = "") -> Text:
    return Text.assemble((keys, "bold"), (" " * bool(keys) + meaning, "dim"), rules, (ending, "dim"))


def _side_by_side(items: list[Text], width: int) -> list[Text]:
    """Fills lines with whole choices, so that no key is parted from its meaning."""
    lines = items[:1]
    for item in items[1:]:
        joined = Text("   ").join([lines[-1], item])
        lines[-1:] = [joined] if joined.cell_len <= width else [lines[-1], item]
    return [row for line in lines for row in wrap(line, width)]


def _shortened(text: str, room: int) -> str:
    """Fits text into one line. It keeps both ends, as a file's name and a command's last step are at the end."""
    line = " ".join(strip_controls(text).split())
    if cell_len(line) <= room:
        return line
    start, end = set_cell_size(line[:room], room // 2), set_cell_size(line[: -room - 1 : -1], (room - 1) // 2)
    return f"{start}…{end[::-1]}"


def _rules(question: Question) -> str:
    return strip_controls(" and ".join(question.rules))


async def _read_line(keyboard: int) -> str:
    """Waits for a line, and returns it with those that came along, since they were pasted together."""
    data = b""
    while True:
        try:
            if not (line := os.read(keyboard, 4096)):
                break
            data += line
        except BlockingIOError:
            if data:
                break
            await asyncio.sleep(_POLL_SECONDS)
    return data.decode(errors="replace")


def _json_or_text(reply: str) -> object:
    with suppress(ValueError, RecursionError):
        value = json.loads(reply)
        json.dumps(value, allow_nan=False)
        return value
    return reply
