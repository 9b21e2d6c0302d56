"""Rows that hold other rows: Label Studio's tasks, conversations, and sets of questions."""

import base64
import re
from collections.abc import Callable, Collection, Iterator
from itertools import chain
from typing import Any, NamedTuple

from burnish.readers.cells import BadCell, as_json_text, from_json, is_image_cell
from burnish.readers.column_names import PAIRS
from burnish.readers.names import plain, quoted
from burnish.readers.table import Row, Table

Cells = dict[str, Any]

_SPEAKERS = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "bot", "model", "chatgpt", "ai"), "assistant"),
}
_IMAGE_MARKER = re.compile(r"\s*<\|?(?:image|img)(?:[ _]?\d+)?\|?>\s*")
_IMAGE_IN_TEXT = re.compile(r"(?:Picture \d+: *)?<img>([^<>]+)</img>\s*")
_SHORT_NAMES = (("q", "a"), ("user", "assistant"), ("human", "assistant"))
_CHAT_COLUMNS = ("messages", "conversations", "conversation", "chat", "dialog")
_WORK = ("annotations", "completions")  # of a task, since and before Label Studio 1.0
_QUESTIONS = {"question", "query", "prompt"}
_ANSWERS = {"answer", "answers", "response", "multiplechoiceanswer"}


class Nesting(NamedTuple):
    name: str
    flatten: Callable[[Cells], list[Cells]]
    """A row to the plain rows that it holds."""


def find_nesting(table: Table, keep: Collection[str | None]) -> Nesting | None:
    """The columns to `keep` are those that a setting names."""

    def mostly(test: Callable[[Cells], bool]) -> bool:
        return 2 * sum(map(test, table.sample)) > len(table.sample)

    if mostly(lambda row: isinstance(row.get("data"), dict) and isinstance(_first(row, *_WORK), list)):
        return Nesting("a Label Studio export", _task)
    texts = {plain(name) for name in table.columns if isinstance(table.sample[0].get(name), str)}
    if any(texts.issuperset(pair) for pair in PAIRS):  # Beside the row's own pair, a list is its history or examples.
        return None
    names = set(map(plain, table.columns))
    numbers = [n for n in range(100) if {f"question{n}", f"answer{n}"} <= names]
    if numbers and not any(keep):
        return Nesting("numbered questions", lambda row: _numbered_questions(row, numbers))
    encoded = [name for name in table.columns if mostly(lambda row: _is_encoded_chat(row.get(name)))]  # noqa: B023
    if len(encoded) == 1 and encoded[0] not in keep and plain(encoded[0]) in _CHAT_COLUMNS:
        (chat,) = encoded
        return Nesting("conversations", lambda row: _exchanges(row | {chat: from_json(row.get(chat))}, (chat,)))
    listed = list(dict.fromkeys(name for row in table.sample for name, cell in row.items() if isinstance(cell, list)))
    listed = [name for name in listed if name not in keep]
    chats = tuple(name for name in listed if mostly(lambda row: is_chat(row.get(name))))  # noqa: B023
    if len(chats) == 1 or set(chats) == {"prompt", "completion"}:
        chats = tuple(sorted(chats, reverse=True))
        has_images = mostly(_has_image)
        return Nesting("conversations", lambda row: _exchanges(row, chats, has_images))
    if len(chats) > 1:
        return None
    for name in (name for name in listed if plain(name) in _CHAT_COLUMNS):
        if mostly(lambda row: _is_bare_chat(row.get(name))):  # noqa: B023
            return Nesting("conversations", lambda row: _exchanges(row | {name: _turns(row.get(name))}, (name,)))  # noqa: B023
    for name in listed:
        if mostly(lambda row: _holds_questions(row.get(name))):  # noqa: B023
            return Nesting("sets of questions", lambda row: list(_questions(row, name)))  # noqa: B023
    asked = next((name for name in listed if plain(name) in ("question", "questions")), None)
    answered = next((name for name in listed if plain(name) in _ANSWERS), None)
    if asked and answered:
        return Nesting("lists of questions", lambda row: _zipped(row, asked, answered))
    return None


def _without(row: Cells, *names: str) -> Cells:
    return {name: cell for name, cell in row.items() if name not in names}


def _objects(value: Any) -> list[Cells]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _task(row: Cells) -> list[Cells]:
    """Every annotator's texts are kept. Of their choices, those marked as ground truth count, or else the last."""
    if not isinstance(data := row.get("data"), dict):
        raise BadCell('the task has no "data". Export it again.')
    annotations = [each for each in _objects(_first(row, *_WORK)) if not each.get("was_cancelled")]
    found: dict[str, dict[str, list[Any]]] = {}
    for annotation in sorted(annotations, key=lambda each: bool(each.get("ground_truth"))):
        for result in _objects(annotation.get("result")):
            kind, control, value = str(result.get("type")), str(result.get("from_name")), result.get("value")
            value, of_kind = value if isinstance(value, dict) else {}, found.setdefault(kind, {})
            if kind == "choices":
                of_kind[control] = value.get("choices", [])
            elif kind == "taxonomy":
                of_kind[control] = [path[-1] for path in value.get("taxonomy", []) if path]
            else:
                of_kind.setdefault(control, []).append(value.get("text") if kind == "textarea" else value)
    text = "answer" if "question" in data else "caption" if any(map(is_image_cell, data.values())) else "target"
    roles = {"choices": "label", "taxonomy": "label", "textarea": text}
    cells = _without(row, "data", *_WORK) | data
    for kind, controls in found.items():
        cells |= {roles.get(kind, kind) if len(controls) == 1 else name: value for name, value in controls.items()}
    return [cells]


def _first(turn: Cells, *keys: str) -> Any:
    return next((turn[key] for key in keys if turn.get(key) is not None), None)


def is_chat(value: Any) -> bool:
    turns = _objects(value)
    return bool(turns) and isinstance(_first(turns[0], "role", "from", "speaker"), str)


def _is_encoded_chat(cell: Any) -> bool:
    return isinstance(cell, str) and is_chat(from_json(cell))


def _is_bare_chat(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 1 and all(isinstance(turn, str) for turn in value)


def _turns(texts: Any) -> list[Cells]:
    """The user begins, and the two take turns."""
    texts = texts if isinstance(texts, list) else []
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def _has_image(row: Cells) -> bool:
    return any(is_image_cell(cell[0] if cell and isinstance(cell, list) else cell) for cell in row.values())


def _image_of(part: Cells) -> Any:
    """A path, an address, or the image itself as a `data:` address."""
    image = _first(part, "image", "path", "image_url", "url")
    image = image.get("url", image) if isinstance(image, dict) else image
    if not (isinstance(image, str) and image.startswith("data:image/")):
        return image
    try:
        return base64.b64decode(image.partition(",")[2])
    except ValueError:
        raise BadCell("an image in the conversation is not valid base64. Encode it again.") from None


def _exchanges(row: Cells, columns: tuple[str, ...], has_image: bool = False) -> list[Cells]:
    """One row for each reply. Its input is all that was said before; a question about an image stands alone."""
    rest, said, rows = _without(row, *columns), list[tuple[str, str]](), []
    images: list[Any] = []
    for turn in chain.from_iterable(_objects(row.get(name)) for name in columns):
        speaker = str(_first(turn, "role", "from", "speaker")).strip().lower()
        content = _first(turn, "content", "value", "text", "parts") or ""
        if calls := _first(turn, "tool_calls", "function_call"):
            content = "\n".join(filter(None, (content if isinstance(content, str) else "", as_json_text(calls))))
        if parts := _objects(content):
            images += filter(None, map(_image_of, parts))
            content = "\n".join(part["text"] for part in parts if isinstance(part.get("text"), str))
        if isinstance(content, str) and (named := list(filter(is_image_cell, _IMAGE_IN_TEXT.findall(content)))):
            images, content = images + named, _IMAGE_IN_TEXT.sub("", content)
        said.append((_SPEAKERS.get(speaker, speaker), content if isinstance(content, str) else as_json_text(content)))
    if images:
        rest["image"] = images
    has_image = has_image or bool(images) or _has_image(rest)
    for at, (speaker, reply) in enumerate(said):
        asked = [text for who, text in said[:at] if who == "user"]
        if speaker != "assistant" or not asked or not reply:
            continue
        if has_image:
            rows.append(rest | {"question": _IMAGE_MARKER.sub(" ", asked[-1]).strip(), "answer": reply})
        elif all(who != "assistant" for who, _ in said[:at]):
            rows.append(rest | {"input": "\n\n".join(text for _, text in said[:at] if text), "target": reply})
        else:
            rows.append(rest | {"input": "\n".join(f"{who}: {text}" for who, text in said[:at]), "target": reply})
    if not rows:
        raise BadCell("the conversation has no reply of the assistant to the user. Add one, or delete the row.")
    return rows


def _as_question(item: Cells) -> Cells | None:
    names = {plain(name): name for name in item}
    for asked, answered in _SHORT_NAMES:
        if asked in names and answered in names:
            pair = {"question": item[names[asked]], "answer": item[names[answered]]}
            return _without(item, names[asked], names[answered]) | pair
    return item if names.keys() & _QUESTIONS or names.keys() >= {"input", "output"} else None


def _holds_questions(value: Any) -> bool:
    return any(_as_question(item) or any(map(_holds_questions, item.values())) for item in _objects(value)[:3])


def _questions(row: Cells, column: str) -> Iterator[Cells]:
    """They may lie several lists deep, as SQuAD's do."""
    if not (items := _objects(row.get(column))):
        raise BadCell(f"{quoted([column])} holds no question. Add one, or delete the row.")
    rest = _without(row, column)
    for item in items:
        if (question := _as_question(item)) is not None:
            yield rest | question
        elif inner := next((name for name, cell in item.items() if _holds_questions(cell)), None):
            yield from _questions(rest | item, inner)
        else:
            yield rest | item


def _numbered_questions(row: Cells, numbers: list[int]) -> list[Cells]:
    """The columns question_1, answer_1, question_2 and so on. A row need not fill them all."""
    cells = {plain(name): cell for name, cell in row.items()}
    rest = {name: cell for name, cell in row.items() if not re.fullmatch(r"(question|answer)\d+", plain(name))}
    pairs = [{"question": cells.get(f"question{n}"), "answer": cells.get(f"answer{n}")} for n in numbers]
    return [rest | pair for pair in [pair for pair in pairs if any(pair.values())] or pairs[:1]]


def _zipped(row: Cells, asked: str, answered: str) -> list[Cells]:
    questions, answers = row.get(asked), row.get(answered)
    if not (isinstance(questions, list) and isinstance(answers, list) and 0 < len(questions) == len(answers)):
        raise BadCell(f"{quoted([asked, answered])} are not lists of one length. Give each question its answer.")
    rest = _without(row, asked, answered)
    return [rest | {"question": _text(one), "answer": _text(other)} for one, other in zip(questions, answers)]


def _text(item: Any) -> Any:
    return (_first(item, "input_text", "text", "question", "answer") or item) if isinstance(item, dict) else item


def key_to_answers(questions: list[str], answers: list[str]) -> str | None:
    """The column that joins two tables with these columns, if one has only questions and the other only answers."""
    asked, answered = set(map(plain, questions)), set(map(plain, answers))
    if "question" not in asked or asked & _ANSWERS or "question" in answered or not answered & _ANSWERS:
        return None
    shared = {plain(name): name for name in questions if name in answers}
    return next((shared[key] for key in ("questionid", "qid", "qaid", "id") if key in shared), None)


def with_answers(questions: Table, answers: Table, key: str) -> Table:
    def rows() -> Iterator[Row]:
        by_key = {}
        for line, row in answers.rows:
            if isinstance(row, str):
                yield 0, f"in {answers.file}, line {line}: {row}"
            else:
                by_key[str(row.get(key))] = row
        unasked = dict.fromkeys(by_key)
        for line, row in questions.rows:
            if isinstance(row, dict):
                unasked.pop(str(row.get(key)), None)
                row = by_key.get(str(row.get(key)), {}) | row
            yield line, row
        for value in unasked:
            yield 0, f"{answers.file} answers the {key} {value}, which no question has. Remove that answer."

    return Table(questions.file, f"{questions.format}, joined by {quoted([key])} to {answers.file}", rows())
