"""`/review` and `/init`. They are not files, as reading a header would cost every run the import of YAML."""

from collections.abc import Mapping
from pathlib import Path

from agentcli.context.skills import Skill

_REVIEW = """\
Review the change whose diff follows, as a careful colleague who did not write it. Change no file.

- Read the code around each hunk, and the callers of whatever changed its meaning, before you judge it.
- Look for what would go wrong: incorrect results, lost data, security holes, unhandled failures, callers or documents
  that were left behind, and tests that were weakened or prove nothing. Also what breaks the project's rules.
- Report only what this change causes, and what you can back with an input or a path through the code. Leave out taste.

List the findings, worst first, each with its `path:line`, what happens and when, and the fix in a sentence. If there
are none, say so. End with what you could not check."""
_INIT = """\
Write `AGENTS.md` at the root of this project. Coding agents read it before every task, so it should hold what they
would otherwise get wrong or spend steps finding out.

1. Read the README, the manifests, the CI configuration, the settings of linters and tests, and some typical code. Look
   for instructions that exist already, as in `CLAUDE.md`, `CONTRIBUTING.md`, `.cursor/rules` or
   `.github/copilot-instructions.md`.
2. Write down the exact commands that set up, build, lint and test the project, and the one that runs a single test; how
   the main parts fit together; conventions that no tool enforces; and files that are generated or must not be edited.
3. Take each fact from the project. Leave out general advice, lists of files, secrets, and what `CLAUDE.md` says, since
   that is read too. Stay under about 60 lines.

If the file exists, keep what its authors wrote, and only correct or add to it. If you cannot write files in this run,
give the text as your answer. Otherwise end by saying which commands you did not try."""

_BUILT_IN = (
    Skill(
        name="review",
        description="Review this thread's changes, or else the branch's, with a fresh context.",
        body=_REVIEW,
        path=Path(__file__),
        scope="built-in",
        argument_hint="[BASE] [FOCUS]",
        is_fresh=True,
        reads_diff=True,
    ),
    Skill(
        name="init",
        description="Draft AGENTS.md from this project.",
        body=_INIT,
        path=Path(__file__),
        scope="built-in",
    ),
)


def with_built_in(skills: Mapping[str, Skill]) -> dict[str, Skill]:
    """Adds the built-in skills that none of these replaces."""
    return {**skills, **{each.name: each for each in _BUILT_IN if each.name not in skills}}
