"""Recognises a row by its fields, as a text, a conversation, a prompt with its completion, or ready tokens."""

import json
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from rankwise.data.readers import format_of, read_rows, read_text
from rankwise.errors import InputError
from rankwise.ops.cross_entropy import IGNORED

MAX_MESSAGES = 10_000
_FIELDS = (
    *("messages", "conversations", "system", "tools", "chat_template_kwargs", "prompt", "completion"),
    *("instruction", "input", "output", "input_ids", "labels", "attention_mask", "text"),
)
_KINDS = (("prompt", "completion"), ("instruction", "output"), ("input_ids",), ("text",))
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
    "human": "user",
}
_SURROGATE = re.compile("[\ud800-\udfff]")

Message = dict[str, Any]


class Text(NamedTuple):
    parts: Iterable[str]


class Chat(NamedTuple):
    messages: list[Message]
    variables: dict[str, Any]
    """For the template, such as `tools`."""
    first_trained: int = 0


class Instruction(Chat):
    """An Alpaca row, which can do without a chat template."""


class Completion(NamedTuple):
    prompt: str
    completion: str


class Tokens(NamedTuple):
    ids: list[int]
    trained: list[bool] | None


Record = Text | Chat | Completion | Tokens


@contextmanager
def located(place: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def read_records(
    files: Sequence[Path], field: str | None, find_format: Callable[[Path], str] = format_of
) -> Iterator[tuple[str, Record]]:
    """Each record and its place. A text file is one. With `field`, every row is that field's text."""
    fields = (field, field.partition(".")[0]) if field else _FIELDS
    for path in files:
        if (kind := find_format(path)) == "text":
            yield str(path), Text(read_text(path))
            continue
        for place, row in read_rows(path, kind, fields):
            if row is not None:
                with located(place):
                    record = _text(row, field) if field else _recognise(row)
                yield place, record


def has_text(path: Path) -> bool:
    """Whether the file is text, or its first row has a `text` field."""
    if (kind := format_of(path)) == "text":
        return True
    return next(("text" in row for _, row in read_rows(path, kind, ["text"]) if row is not None), True)


def encodable(text: str) -> str:
    """With U+FFFD for each lone surrogate, which JSON can hold and a tokenizer cannot. The length is unchanged."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def _recognise(row: dict[str, Any]) -> Record:
    present = {key for key, value in row.items() if value is not None}
    if any(row.get(key) for kind in _KINDS for key in kind):  # A CSV row has empty cells for the other kinds.
        present -= {key for kind in _KINDS if all(row.get(key) == "" for key in kind) for key in kind}
    for key in ("messages", "conversations"):
        if key in present and row[key] != "":
            return Chat(_with_system(row, _messages(row, key)), _variables(row))
    if {"prompt", "completion"} <= present:
        if all(_holds_messages(row[key]) for key in ("prompt", "completion")):
            row = row | {key: _decoded(row[key]) for key in ("prompt", "completion")}
        if isinstance(row["prompt"], str) and isinstance(row["completion"], str):
            return Completion(encodable(row["prompt"]), encodable(row["completion"]))
        prompt = _with_system(row, _messages(row, "prompt", "user"))
        return Chat(prompt + _messages(row, "completion", "assistant"), _variables(row), len(prompt))
    if {"instruction", "output"} <= present:
        question = "\n\n".join(filter(None, (_string(row, "instruction"), _string(row, "input"))))
        turns = [{"role": "user", "content": question}, {"role": "assistant", "content": _string(row, "output")}]
        return Instruction(_with_system(row, turns), {})
    if "input_ids" in present:
        return _tokens(row)
    if "text" in row:
        return _text(row, "text")
    if nulls := [key for key in _FIELDS if key in row and key not in present]:
        raise InputError(f"{nulls[0]!r} is null. Fill it in, or remove the row.")
    raise InputError(
        f"its fields are {reprlib.repr(list(row))}. A row needs messages, conversations, prompt and completion, "
        "instruction and output, input_ids, or text. Rename them, or choose a text field with --text-field."
    )


def _text(row: dict[str, Any], field: str) -> Text:
    value: Any = row
    for key in [field] if field in row else field.split("."):
        if isinstance(value, dict) and (key in value or value is not row):
            value = value.get(key)
        elif isinstance(value, list) and key.isdecimal() and int(key) < len(value):
            value = value[int(key)]
        elif value is not None:
            found = reprlib.repr(list(value) if isinstance(value, dict) else value)
            raise InputError(f"there is no field {field!r}, only {found}. Choose one with --text-field.")
    if not isinstance(value, str | None):
        raise InputError(f"{field!r} is {reprlib.repr(value)}, not text. Choose a text field with --text-field.")
    return Text([encodable(value)] if value else [])


def _string(row: dict[str, Any], key: str) -> str:
    if not isinstance(value := row.get(key), str | None):
        raise InputError(f"{key!r} is {reprlib.repr(value)}, not text.")
    return value or ""


def _decoded(value: Any) -> Any:
    """CSV cells, and many datasets' tools and arguments, hold JSON as a string."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _holds_messages(value: Any) -> bool:
    value = _decoded(value)
    is_list = isinstance(value, list) and bool(value)
    return is_list and all(isinstance(each, dict) and each.keys() & {"role", "from"} for each in value)


def _list(row: dict[str, Any], key: str, kind: type, noun: str) -> list[Any]:
    value = _decoded(row[key])
    if not (isinstance(value, list) and all(type(item) is kind for item in value)):
        raise InputError(f"{key!r} is {reprlib.repr(value)}, not a list of {noun}.")
    return value


def _messages(row: dict[str, Any], key: str, role_of_string: str | None = None) -> list[Message]:
    if role_of_string and isinstance(row[key], str):
        return [{"role": role_of_string, "content": row[key]}]
    messages = _list(row, key, dict, 'messages such as {"role": "user", "content": "..."}')
    if len(messages) > MAX_MESSAGES:
        raise InputError(f"it has {len(messages):,} messages, and the limit is {MAX_MESSAGES:,}. Split it.")
    return [_message(message) for message in messages]


def _message(given: Message) -> Message:
    message = {key: value for key, value in given.items() if value is not None and key not in ("from", "value")}
    speaker, content = given.get("role") or given.get("from"), message.get("content", given.get("value"))
    if (role := _ROLES.get(str(speaker).strip().lower())) is None:
        raise InputError(f"a message's role is {reprlib.repr(speaker)}. Use system, user, assistant or tool.")
    if speaker == "function_call":
        calls = _decoded(content)
        message["tool_calls"], content = calls if isinstance(calls, list) else [calls], ""
    if message.get("tool_calls"):
        message["tool_calls"] = [_tool_call(call) for call in _list(message, "tool_calls", dict, "calls")]
        content = content or ""
    else:
        message.pop("tool_calls", None)  # Templates test for the key.
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "".join(_string(part, "text") for part in content)
    if not (isinstance(content, str) or (role == "tool" and isinstance(content, dict | list))):
        raise InputError(f"a {role} message's content is {reprlib.repr(content)}. Only text can be trained on.")
    return message | {"role": role, "content": content}


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    """Templates take arguments as an object, and would quote the string that OpenAI's format has."""
    function = call.get("function", call)
    if not (isinstance(function, dict) and "name" in function):
        raise InputError(f"the tool call {reprlib.repr(call)} has no function name.")
    function = function | {"arguments": _decoded(function.get("arguments", {}))}
    return (call if "function" in call else {"type": "function", **call}) | {"function": function}


def _with_system(row: dict[str, Any], messages: list[Message]) -> list[Message]:
    if not row.get("system") or (messages and messages[0]["role"] == "system"):
        return messages
    return [{"role": "system", "content": _string(row, "system")}, *messages]


def _variables(row: dict[str, Any]) -> dict[str, Any]:
    variables = _decoded(row.get("chat_template_kwargs")) or {}
    if not isinstance(variables, dict):
        raise InputError(f"'chat_template_kwargs' is {reprlib.repr(variables)}, not an object.")
    tools = _list(row, "tools", dict, "JSON schemas") if row.get("tools") else []
    return variables | ({"tools": tools} if tools else {})


def _tokens(row: dict[str, Any]) -> Tokens:
    keys = [key for key in ("input_ids", "labels", "attention_mask") if row.get(key) not in (None, "")]
    lists = {key: _list(row, key, int, "whole numbers") for key in keys}
    ids = lists.get("input_ids", [])
    for key, values in lists.items():
        if len(values) != len(ids):
            raise InputError(f"it has {len(ids):,} input_ids and {len(values):,} {key}. Give one for each token.")
    if mask := lists.get("attention_mask"):
        lists = {key: [value for value, kept in zip(lists[key], mask, strict=True) if kept] for key in keys}
        ids = lists["input_ids"]
    if "labels" not in lists:
        return Tokens(ids, None)
    for token, label in zip(ids, lists["labels"], strict=True):
        if label not in (token, IGNORED):
            raise InputError(f"the token {token} has the label {label}. Labels are unshifted: the token, or {IGNORED}.")
    return Tokens(ids, [label != IGNORED for label in lists["labels"]])
