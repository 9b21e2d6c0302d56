"""One way to write each query, so that a model need not guess its author's case, spacing and aliases."""

import re
from dataclasses import dataclass, field

from burnish.readers import Record

_TOKEN = re.compile(
    r"""[xX]?'(?:[^']|'')*'|"(?:[^"]|"")*"|`[^`]*`|\[[^\]]*\]|--[^\n]*|/\*.*?\*/"""
    r"|(?<![\w.])(?:\d+\.\d*|\.\d+|\d+)(?:[eE][-+]?\d+)?(?!\w)|::|[:@$?]?[\w\x80-\U0010ffff][\w$\x80-\U0010ffff]*|->>?|[<>!=]=|<>|<<|>>|\|\||\S",
    re.DOTALL,
)
_NAME = re.compile(r"[^\W\d]\w*", re.ASCII)  # SQLite ignores the case of no other letters
_COMPOUND = {"union", "intersect", "except"}
_AFTER_A_TABLE = {*_COMPOUND, "where", "on", "using", "group", "order", "having", "limit", "window", "indexed", "not"}
_AFTER_A_TABLE |= {"join", "inner", "left", "right", "full", "cross", "natural", "fetch", "offset", "for", "with"}
_KEYWORDS = {*_AFTER_A_TABLE, "select", "distinct", "from", "as", "by", "and", "or", "in", "is", "like", "between"}
_KEYWORDS |= {"asc", "desc", "all", "null", "exists", "with", "case", "when", "then", "else", "end", "offset", "outer"}


def database_of(record: Record) -> str | None:
    name = record.extra.get("db_id")
    return None if name is None else str(name).strip()


def is_query(text: str) -> bool:
    return re.match(r"\s*(select|with)\b", text, re.IGNORECASE) is not None


def normalised(query: str, context: str) -> str:
    """The same query, with a space between its tokens and with tables' names in place of their aliases.

    A name is spelled as in `context`, the input, from where the model can then copy it. The rest is in lower case.
    """
    if not is_query(query):
        return query
    tokens = _without_aliases([token for token in _TOKEN.findall(query) if not token.startswith(("--", "/*"))])
    spellings = {word.lower(): word for word in _NAME.findall(context)}  # the last, since a schema follows its question

    def spelled(token: str, following: str) -> str:
        if not _NAME.fullmatch(token):
            return token
        word = token.lower()
        return word if word in _KEYWORDS or following == "(" else spellings.get(word, word)

    return " ".join(map(spelled, tokens, [*tokens[1:], ""]))


@dataclass(eq=False)
class _Select:
    outer: "_Select | None"
    tables: list[str] = field(default_factory=list)
    """Every name that its FROM uses, aliases too."""
    aliases: dict[str, tuple[str, range]] = field(default_factory=dict)
    """Each alias's table, and the tokens that introduce it."""
    in_from: bool = False

    def visible(self) -> list["_Select"]:
        return [self, *(self.outer.visible() if self.outer else [])]


def _without_aliases(tokens: list[str]) -> list[str]:
    """An alias stays wherever its table's name could mean something else, as in a join of a table with itself."""
    words, selects = [token.lower() for token in tokens], _selects(tokens)
    owners = {
        at: owner
        for at, word in enumerate(words[:-1])
        if words[at + 1] == "." and (owner := next((s for s in selects[at].visible() if word in s.aliases), None))
    }
    aliases = {alias for select in selects for alias in select.aliases}
    if any(table.lower() in aliases for select in selects for table, _ in select.aliases.values()):
        return tokens  # one table goes by the name of another
    # Such as a quoted one, or one in the ORDER BY of a UNION.
    stray = {word.strip("\"'`[]") for at, word in enumerate(words[:-1]) if words[at + 1] == "." and at not in owners}
    result = list(tokens)
    for select in dict.fromkeys(selects):
        for alias, (table, places) in select.aliases.items():
            uses = [at for at, owner in owners.items() if owner is select and words[at] == alias]
            between = {s for at in uses for s in selects[at].visible() if select in s.visible()} | {select}
            is_named = table.lower() in stray
            if sum(each.tables.count(table.lower()) for each in between) == 1 and not is_named and alias not in stray:
                for at in (*uses, *places):
                    result[at] = table if at in uses else ""
    return list(filter(None, result))


def _selects(tokens: list[str]) -> list[_Select]:
    """The SELECT that each token belongs to."""
    words, stack, found = [*(token.lower() for token in tokens), "", "", ""], [_Select(None)], []
    for at, word in enumerate(words[:-3]):
        if word == "(":
            stack.append(_Select(stack[-1]))
        elif word == ")" and len(stack) > 1:
            stack.pop()
        elif word in _COMPOUND:
            stack[-1] = _Select(stack[-1].outer)
        select = stack[-1]
        if word in ("from", "where", "group", "order", "having", "limit"):
            select.in_from = word == "from" and words[at - 1] != "distinct"
        elif select.in_from and words[at - 3 : at : 2] in (["from", "."], ["join", "."], [",", "."]):
            select.tables.append(word.strip('"`[]'))  # after its schema's name
        elif select.in_from and words[at - 1] in ("from", "join", ",", ")", "as") and words[at + 1] != ".":
            select.tables.append(word.strip('"`[]'))
            place = at + 1 + (words[at + 1] == "as")
            is_table = words[at - 1] in ("from", "join", ",") and _NAME.fullmatch(word)
            if is_table and _NAME.fullmatch(words[place]) and words[place] not in _AFTER_A_TABLE:
                select.aliases[words[place]] = tokens[at], range(at + 1, place + 1)
                select.tables += [words[place]] * (place == at + 1)
        found.append(select)
    return found
