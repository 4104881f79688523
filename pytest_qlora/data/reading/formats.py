"""A record as a row: by the recipe's column mapping, or else by the names of its columns."""

import functools
import re
from collections.abc import Iterable
from typing import Any

from pytest_qlora.core.recipe.sources import Columns, RowSource, template_variables
from pytest_qlora.core.rows import Message, Row, is_absent, key_of, normalized, spoken
from pytest_qlora.core.text import excerpt, nearest, some_of
from pytest_qlora.data.reading.turns import as_text, is_conversation, read_tools, read_turns, structure

_CONVERSATIONS = ("messages", "conversations", "conversation")
_PROMPTS = ("instruction", "prompt", "question", "query", "input")
_ANSWERS = ("completion", "output", "response", "answer")
_PARTS_OF_A_ROW = {
    *(*_CONVERSATIONS, *_PROMPTS, *_ANSWERS),
    *("context", "history", "system", "system_prompt", "reasoning_content", "reasoning", "thinking"),
}
_MEDIA = {"image", "images", "video", "videos", "audio", "audios"}
_MEDIA_FILE = re.compile(r"^data:|\.(png|jpe?g|gif|webp|bmp|tiff?|mp[34]|wav|flac)\W*$", re.IGNORECASE)
_HOLDS_TURNS = re.compile(r"""\[\s*\{\s*["']role["']""")
_PLACE = re.compile(r"\{([^\W\d][\w -]*)\}")
MAPPING_HINT = 'name them, as in columns = { prompt = "text", completion = "label" } or --column prompt=text'


def known_columns(source: RowSource) -> set[str]:
    """The names by which a table's header is recognised."""
    if source.columns is None:
        return {*_CONVERSATIONS, *_PROMPTS, *_ANSWERS, "text", "system"}
    given = source.columns.model_dump(exclude_none=True).values()
    places = [place for each in given for place in (each if isinstance(each, list) else [each])]
    return {key_of(name) for place in places for name in [place, *_PLACE.findall(place)]}


def unread_columns(row: Row, name: str) -> list[str]:
    """Columns that look like a part of the row, and whose text is not in it. Beside plain text, any other column."""
    if name == "text":
        return [column for column in row.columns if key_of(column) != "text"]
    parts = {column: value for column, value in row.columns.items() if key_of(column) in _PARTS_OF_A_ROW}
    if name == "mapped" or len(parts) < 2:
        return []
    texts = [value for turn in row.messages for value in (spoken(turn), *turn.values()) if isinstance(value, str)]
    structured = {name, "history"} if name not in (*_CONVERSATIONS, "prompt") else {name}

    def is_read(value: Any) -> bool:
        if is_absent(value) or not value or is_conversation(value) or _HOLDS_TURNS.match(text := as_text(value, "")):
            return True
        return any(text in turn for turn in texts) or normalized(text) in normalized(" ".join(texts))

    return [column for column, value in parts.items() if key_of(column) not in structured and not is_read(value)]


def unread_note(file: str, columns: Iterable[str]) -> str:
    names = some_of(excerpt(name, 30) for name in columns)
    mapping = 'columns = { prompt = "{instruction}\\n\\n{input}", completion = "output" }'
    return f"the model is never shown {names} of {file}; if it should be, use a mapping such as {mapping}, or --column"


def unknown_columns(names: Iterable[str]) -> str:
    listed = some_of((excerpt(name, 30) for name in names), 8) or "none"
    wanted = '"messages", "conversations", "instruction", "prompt" or "text"'
    return f"no {wanted} among the columns ({listed}); {MAPPING_HINT}"


@functools.lru_cache(maxsize=64)
def _keys(names: tuple[str, ...]) -> tuple[str, ...]:
    keys = tuple(map(key_of, names))
    if len(set(keys)) < len(keys):
        twice = next(key for at, key in enumerate(keys) if key in keys[:at])
        raise ValueError(f"two keys differ only in case or spacing: {excerpt(twice, 40)}")
    return keys


def to_row(record: Any, line: int, source: RowSource) -> tuple[Row, str]:
    """The row and the name of its format. ValueError says what is wrong with the record."""
    if isinstance(record, str):
        record = {"text": record}
    elif is_conversation(record):
        record = {"messages": record}
    elif isinstance(record, list) and len(record) == 2 and isinstance(record[0], str):
        record = {"prompt": record[0], "completion": record[1]}
    elif not isinstance(record, dict):
        raise ValueError(f"a row is an object, not {record!r:.40}")
    fields = dict(zip(_keys(tuple(record)), record.values(), strict=True))
    _refuse_media(fields, source)
    kwargs = (source.chat_template_kwargs or {}) | _template_kwargs(fields.get("chat_template_kwargs"))
    # A mapped file may have conversations mixed in, such as those of `qlora replay`.
    if source.columns and not ("messages" in fields and known_columns(source).isdisjoint(fields)):
        fields, name = _mapped(fields, source.columns), "mapped"
        messages, plain = [*_history(fields.get("history")), *_by_name(fields)[0]], "text" in fields
    else:
        messages, name = _by_name(fields)
        plain = name == "text" or (name == "prompt" and isinstance(fields["prompt"], str))
    is_text = plain and messages[0]["role"] == "assistant"
    system = fields.get("system", fields.get("system_prompt"))
    system = source.system if is_absent(system) or system == "" else as_text(system, '"system"')
    if system and not is_text and messages[0]["role"] != "system":
        messages, plain = [{"role": "system", "content": system}, *messages], False
    tools = None if is_text else read_tools(fields.get("tools") or fields.get("functions"))
    row = Row(messages=messages, plain=plain, tools=tools, chat_template_kwargs=kwargs, columns=record, line=line)
    return row, name


def _refuse_media(fields: dict[str, Any], source: RowSource) -> None:
    """Read as text alone, such a row would ask about a picture that the model never sees."""
    for key in () if source.columns else fields.keys() & _MEDIA:
        value = fields[key]
        if (value and isinstance(value, list | dict | bytes)) or _MEDIA_FILE.search(str(value)):
            raise ValueError(f'the row has "{key}", and only text is read; {MAPPING_HINT} to read its text alone')


def _template_kwargs(value: Any) -> dict[str, Any]:
    given = {} if is_absent(value) or value == "" else structure(value, '"chat_template_kwargs"')
    if not isinstance(given, dict):
        raise ValueError(f'"chat_template_kwargs" should be an object, not {value!r:.40}')
    try:  # Parquet gives every row every key, empty where the row had none.
        return template_variables({str(key): item for key, item in given.items() if item is not None})
    except ValueError as error:
        raise ValueError(f"chat_template_kwargs: {error}") from None


def _mapped(fields: dict[str, Any], columns: Columns) -> dict[str, Any]:
    def value(name: str) -> Any:
        if key_of(name) not in fields:
            found = nearest(name, fields) or f"; there are {some_of((excerpt(key, 30) for key in fields), 8)}"
            raise ValueError(f"no column {excerpt(name, 40)}{found}")
        return fields[key_of(name)]

    def filled(place: str | list[str]) -> Any:
        if isinstance(place, list):
            values = [value(place[0]), *(fields.get(key_of(name)) for name in place[1:])]
            return "\n".join(filter(None, (as_text(each, "the prompt") for each in values if not is_absent(each))))
        if key_of(place) in fields or not _PLACE.search(place):
            return value(place)
        return _PLACE.sub(lambda found: as_text(value(found[1]), excerpt(found[1])), place)

    return {part: filled(place) for part, place in vars(columns).items() if place is not None}


def _by_name(fields: dict[str, Any]) -> tuple[list[Message], str]:
    for key in _CONVERSATIONS:
        # Joined tables give every row every column, empty where it is of another format.
        if key in fields and (fields[key] or not fields.keys() & {*_PROMPTS, "text"}):
            return read_turns(fields[key], f'"{key}"'), key
    prompts = [key for key in _PROMPTS if key in fields]
    if "prompt" in fields and ("completion" in fields or fields.keys().isdisjoint(_ANSWERS)):
        prompts.insert(0, "prompt")
    if prompts:
        asked = next((key for key in prompts if not is_absent(fields[key])), prompts[0])
        if not is_absent(fields[asked]) or is_absent(fields.get("text")):
            return _pair(fields, asked), "alpaca" if asked == "instruction" else asked
    if "text" in fields:
        return [{"role": "assistant", "content": as_text(fields["text"], '"text"')}], "text"
    raise ValueError(unknown_columns(fields))


def _pair(fields: dict[str, Any], asked: str) -> list[Message]:
    messages = [*_history(fields.get("history") if asked != "prompt" else None), *_side(fields[asked], "user", asked)]
    for key in ("input", "context") if asked in ("instruction", "question", "query") else ():
        if not is_absent(fields.get(key)) and (more := as_text(fields[key], key)).strip():
            messages[-1] = messages[-1] | {"content": "\n\n".join(filter(None, [messages[-1]["content"], more]))}
    answers = [key for key in _ANSWERS if not is_absent(fields.get(key))]
    usual = {"prompt": "completion", "instruction": "output", "question": "answer", "input": "output"}.get(asked)
    if usual in answers:
        answers = [usual]
    elif len(answers) > 1:
        raise ValueError(f'either "{answers[0]}" or "{answers[1]}" could be the answer; {MAPPING_HINT}')
    return messages + [turn for key in answers for turn in _side(fields[key], "assistant", key)]


def _side(value: Any, role: str, key: str) -> list[Message]:
    if is_conversation(value) or (isinstance(value, str) and _HOLDS_TURNS.match(value)):
        return read_turns(value, f'"{key}"')
    if role == "user" and isinstance(value, dict | list):
        raise ValueError(f'"{key}" should be text or a list of turns, not {value!r:.40}')
    return [{"role": role, "content": as_text(value, f'"{key}"')}]


def _history(value: Any) -> list[Message]:
    """LLaMA-Factory's earlier exchanges of an Alpaca row."""
    pairs = structure(value, '"history"') if value and not is_absent(value) else []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise ValueError(f'"history" should be a list of [question, answer] pairs, not {value!r:.40}')
    roles = ("user", "assistant")
    return [
        {"role": role, "content": as_text(text, '"history"')}
        for p in pairs
        for role, text in zip(roles, p, strict=True)
    ]
