"""Ranks passages for a query by their words, their neighbours' words and, if there are vectors, their meaning."""

import math
import re
import sys
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from heapq import nlargest
from typing import NamedTuple

from agentcli.core.messages import to_json
from agentcli.threads import terms
from agentcli.threads.index import KEY_SHIFT, Database

Scores = Mapping[int, float]  # by passage id

_CANDIDATES = 200
_VERY_COMMON = 10_000  # passages
# How much a word counts when it is this far from a passage. An answer seldom repeats its question's words.
_WORDS_NEARBY = {0: 0.8, -1: 0.45, 1: 0.35, -2: 0.3, 2: 0.25, -3: 0.12, 3: 0.12, -4: 0.1, 4: 0.1}
_MEANING_NEARBY = {0: 0.6, -1: 0.22, 1: 0.18}
_MEANING_WEIGHT = 0.4  # the score for words is at most 1
_FULL_MATCH = 6  # a passage that has this many of a long query's rarest words gets the full score
_MONTHS = "January February March April May June July August September October November December"


class Passage(NamedTuple):
    id: int
    thread: str
    position: int  # of its message in the thread, from 1
    part: int  # of its message, from 0
    message: str
    role: str  # the message's kind, if it has one
    created_at: str
    text: str


@dataclass(frozen=True)
class SearchScope:
    """The threads and passages that a search covers."""

    resource: str | None = None
    thread: str | None = None
    sub_agents: bool = False
    excluded: tuple[int, int] = (0, 0)  # the first and last id of the passages to skip

    def condition(self, database: Database, id_column: str) -> str:
        """Returns SQL that tests whether a passage id is in scope, and fills the temporary table that it uses."""
        database.execute("CREATE TEMP TABLE IF NOT EXISTS scope (key INTEGER PRIMARY KEY)")
        database.execute("DELETE FROM scope")
        database.execute(
            """INSERT INTO scope SELECT key FROM threads
            WHERE coalesce(resource = ?1, 1) AND coalesce(id = ?2, ?3 OR parent IS NULL) AND problem IS NULL""",
            [self.resource, self.thread, self.sub_agents],
        )
        first, last = self.excluded
        return f"{id_column} >> {KEY_SHIFT} IN scope AND +{id_column} NOT BETWEEN {first} AND {last}"


def passages(database: Database, condition: str, *values: object) -> list[Passage]:
    rows = database.execute(
        f"""SELECT p.id, t.id, position, part, message, role, p.created_at, text
        FROM passages p JOIN threads t ON t.key = p.id >> {KEY_SHIFT} WHERE {condition}""",
        values,
    )
    return list(map(Passage._make, rows))


def rank(
    database: Database, query: str, scope: SearchScope, wanted: int, similarity: Scores | None = None
) -> list[tuple[float, Passage]]:
    """Returns each matching message's best passage, best first. There may be more than `wanted` to choose from."""
    count = min(max(_CANDIDATES, 4 * wanted), sys.maxsize)  # SQLite takes no larger number
    in_scope = scope.condition(database, "rowid")
    # Frequencies are counted in scope. FTS5 counts over all resources, where one person's daily topic looks rare.
    frequencies = {
        term: database.execute(f"SELECT count(*) FROM words(?) WHERE {in_scope}", [term]).fetchone()[0]
        for term in terms.expressions(query)
    }
    meaning = _by_meaning(similarity or {})
    candidates = _bm25_candidates(database, frequencies, in_scope, count)
    candidates.update(nlargest(count, meaning, key=meaning.__getitem__))
    words = _by_words(database, frequencies, candidates)
    named = set(re.findall(r"\w+", query))
    months = {f"{number:02}" for number, name in enumerate(_MONTHS.split(), 1) if name in named}
    years = {word for word in named if re.fullmatch(r"20\d\d", word)}
    scored = [
        ((words[p.id] + _MEANING_WEIGHT * meaning.get(p.id, 0)) * _boost(p, named, months, years), p)
        for p in passages(database, "p.id IN (SELECT value FROM json_each(?))", to_json(list(candidates)))
    ]
    scored.sort(key=lambda each: (each[0], each[1].created_at), reverse=True)
    best_per_message: dict[tuple[str, int], tuple[float, Passage]] = {}
    for score, passage in scored:
        best_per_message.setdefault((passage.thread, passage.position), (score, passage))
    return list(best_per_message.values())


def _bm25_candidates(database: Database, frequencies: dict[str, int], in_scope: str, count: int) -> set[int]:
    """The ids that BM25 ranks highest. For speed, a very common word is scored only in its latest passages."""
    statement = f"""SELECT id FROM (
        SELECT rowid AS id, bm25(words) AS score FROM words(?) WHERE {in_scope} ORDER BY rowid DESC LIMIT ?
    ) ORDER BY score, id DESC LIMIT ?"""
    rare = [term for term, frequency in frequencies.items() if frequency <= _VERY_COMMON]
    common = [term for term in frequencies if term not in rare]
    found: set[int] = set()
    for group, limit in ((rare, sum(frequencies.values())), (common, _VERY_COMMON)):
        if group and len(found) < count:
            rows = database.execute(statement, [" OR ".join(group), max(limit, count), count])
            found.update(row[0] for row in rows)
    return found


def _by_words(database: Database, frequencies: dict[str, int], candidates: set[int]) -> Scores:
    """Scores each candidate by the share of the query that is in or near it. Rare words count more."""
    scores: dict[int, float] = defaultdict(float)
    if not candidates:
        return scores
    database.execute("CREATE TEMP TABLE IF NOT EXISTS nearby (id INTEGER PRIMARY KEY)")
    database.execute("DELETE FROM nearby")
    nearby = {each + step for each in candidates for step in _WORDS_NEARBY}
    database.execute("INSERT INTO nearby SELECT value FROM json_each(?)", [to_json(list(nearby))])
    [total] = database.execute("SELECT total(messages) FROM threads WHERE key IN scope").fetchone()
    rarities = []
    for expression, found in frequencies.items():
        rarities.append(rarity := math.log(1 + (max(total - found, 0) + 0.5) / (found + 0.5)))
        statement = "SELECT rowid, -bm25(words) FROM words(?) WHERE +rowid IN nearby"
        strengths = dict(database.execute(statement, [expression]))
        strongest = max(strengths.values(), default=1)
        absence: dict[int, float] = defaultdict(lambda: 1)
        for passage_id, strength in strengths.items():
            for step, weight in _WORDS_NEARBY.items():
                absence[passage_id - step] *= 1 - weight * (strength / strongest) ** 0.25
        for each in candidates & absence.keys():
            scores[each] += rarity * (1 - absence[each])
    full = max([sum(nlargest(_FULL_MATCH, rarities)), *scores.values()])
    return defaultdict(float, {each: score / full for each, score in scores.items()})


def _by_meaning(similarity: Scores) -> Scores:
    """Scales similarity from 0 for the average passage to 1 for the nearest, since models' scales differ."""
    blended = {
        each: sum(weight * similarity.get(each + step, own) for step, weight in _MEANING_NEARBY.items())
        for each, own in similarity.items()
    }
    average, top = sum(blended.values()) / max(len(blended), 1), max(blended.values(), default=0)
    if top - average < 1e-6:
        return dict.fromkeys(blended, 1)
    return {each: (value - average) / (top - average) for each, value in blended.items() if value >= average}


def _boost(passage: Passage, words: set[str], months: set[str], years: set[str]) -> float:
    """Boosts a passage from a month, year or speaker that the query names."""
    # Short messages such as "Thanks!" are close to every query, so they count less.
    factor = 0.85 + 0.15 * min(len(passage.text) / 160, 1)
    year, month = passage.created_at[:4], passage.created_at[5:7]
    if month in months and (year in years or not years):
        factor *= 1.6
    elif year in years:
        factor *= 1.1
    speaker, colon, _ = passage.text[:30].partition(": ")  # as in a pasted or imported dialogue
    return factor * (1.15 if colon and speaker in words else 1)
