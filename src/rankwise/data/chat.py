"""Finds the assistant's turns in a chat template's own rendering, as character offsets.

A turn starts where the generation prompt for it ends. Its content ends where a rendering with a sentinel after that
content begins to agree with the real one again. Only the template's own text follows, up to the next message, and the
token that ends the turn is in that. So nothing that a message says or quotes can move a span.
"""

import json
import os
import re
from collections.abc import Callable, Iterator
from datetime import date
from functools import cached_property, partial
from itertools import count
from typing import Any

from rankwise.data.rows import Chat, Message, encodable
from rankwise.errors import InputError

_SENTINEL = "~5f0c1e9a7b3d~"  # ASCII, so that `tojson` leaves it alone, and sorted after any argument's name
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


class ChatTemplate:
    def __init__(self, tokenizer: Any, today: date | None = None) -> None:
        """`today` is the date that the template sees, so that a run resumed on a later day has the same tokens."""
        self._tokenizer = tokenizer
        given = tokenizer.chat_template or {}
        self.sources = {
            name: _TODAY.sub(lambda call: repr((today or date.today()).strftime(call[2])), source)
            for name, source in ({"default": given} if isinstance(given, str) else given).items()
        }

    def render(self, chat: Chat) -> tuple[str, str]:
        """The rendering, and what must follow it to end the last turn, if only the next role's marker does."""
        text, last = self._render(chat), len(chat.messages) - 1
        self._require_calls_shown(chat)
        if chat.messages[last]["role"] != "assistant":
            return text, ""
        if (
            self.stop_token
            and text.rstrip().endswith(self.stop_token)
            and self.stop_token not in chat.messages[last]["content"]
        ):
            return text, ""
        end = self._content_end(chat, text, last)
        if end is None or any(token.special for token in self._added_in(text[end:])):
            return text, ""
        role = "tool" if "tool_calls" in chat.messages[last] else "user"
        longer = chat._replace(messages=[*chat.messages, {"role": role, "content": "."}])
        longer_text = self._render(longer)
        ending = self._ending(longer, longer_text, last, self._content_end(longer, longer_text, last) or 0)
        return text, ending[len(text) - end :] if ending.startswith(text[end:]) else ""

    def spans(self, chat: Chat, text: str, added: str) -> Iterator[tuple[int, int]]:
        """Of each trained turn in `text + added`, which `render` gave, through the token that ends it."""
        for turn, message in enumerate(chat.messages):
            if turn < chat.first_trained or message["role"] != "assistant" or message.get("weight") == 0:
                continue
            if (end := self._content_end(chat, text, turn)) is not None:  # else the template drops this turn
                is_open = added and turn == len(chat.messages) - 1
                stop = len(text + added) if is_open else end + len(self._ending(chat, text, turn, end))
                yield self._start(chat, text, turn), stop

    def _require_calls_shown(self, chat: Chat) -> None:
        """Otherwise the model would learn to answer with nothing where it should call a tool."""
        numbers = count()

        def numbered(value: Any) -> Any:
            mark = f"{_SENTINEL}{next(numbers)}~"
            return value | {mark: mark} if isinstance(value, dict) else mark

        calls = [call["function"]["name"] for message in chat.messages for call in message.get("tool_calls", ())]
        if calls:
            text = self._render(chat._replace(messages=[_with_arguments(each, numbered) for each in chat.messages]))
            for name in (name for number, name in enumerate(calls) if f"{_SENTINEL}{number}~" not in text):
                raise InputError(
                    f"the chat template leaves out the call of the tool {name!r}, so it cannot be trained. "
                    "Give a template that shows such calls with --chat-template, or remove the row."
                )

    def _render(self, chat: Chat, prompt: bool = False) -> str:
        return self._apply(_in_parts(chat) if self._takes_parts else chat, prompt)

    @cached_property
    def _takes_parts(self) -> bool:
        """A multimodal model's template may silently drop content that is not a list of parts."""

        def shows(chat: Chat) -> bool:
            try:
                return _SENTINEL in self._apply(chat, False)
            except InputError:
                return False

        chat = Chat([{"role": "user", "content": "a"}, {"role": "assistant", "content": _SENTINEL}], {})
        return not shows(chat) and shows(_in_parts(chat))

    def _apply(self, chat: Chat, prompt: bool) -> str:
        source = self.sources.get("tool_use" if "tools" in chat.variables else "default", self.sources.get("default"))
        if source is None:
            raise InputError("this is a conversation, and the model has no chat template. Give one: --chat-template.")
        apply = partial(self._tokenizer.apply_chat_template, chat_template=source, tokenize=False)
        try:
            try:
                return encodable(apply(chat.messages, add_generation_prompt=prompt, **chat.variables))
            except TypeError:  # DeepSeek's template takes a call's arguments only as a string.
                messages = [_with_arguments(message, _as_string) for message in chat.messages]
                return encodable(apply(messages, add_generation_prompt=prompt, **chat.variables))
        except Exception as error:  # A template can raise anything.
            raise InputError(f"the chat template cannot render this conversation: {error}") from None

    def _start(self, chat: Chat, text: str, turn: int) -> int:
        if turn == 0:
            return self._content_start(chat, text, turn) or 0
        before = chat._replace(messages=chat.messages[:turn])
        prompt = self._render(before, prompt=True)
        if text.startswith(prompt):
            return len(prompt)
        # Earlier turns render differently once more follow, or the prompt opens a block that this turn lacks.
        in_text, in_prompt = self._content_end(chat, text, turn - 1), self._content_end(before, prompt, turn - 1, True)
        content_start = self._content_start(chat, text, turn)
        if in_text is None or in_prompt is None:
            return len(_shared_start(text, prompt)) if content_start is None else content_start
        header = _shared_start(text[in_text:content_start], prompt[in_prompt:])
        return in_text + len(header)

    def _ending(self, chat: Chat, text: str, turn: int, end: int) -> str:
        """The template's text from `end`, where the turn's content stops, through what ends the turn."""
        if self.stop_token and text.startswith(self.stop_token, end):
            return self.stop_token
        between = self._between(chat, text, turn, end)
        ending = self._through_stop(between, self.stop_token)
        # A call may be closed by one special token, and handed to the tool by another, as in Gemma 4.
        may_go_on = "tool_calls" in chat.messages[turn] and not (self.stop_token and ending.endswith(self.stop_token))
        if ending and not may_go_on:
            return ending
        if turn == len(chat.messages) - 1:
            return self._through_last_special(between) or ending or between
        shorter = chat._replace(messages=chat.messages[: turn + 1])
        alone = self._render(shorter)
        as_last = alone[self._content_end(shorter, alone, turn) :]
        if ending:
            return max(ending, self._through_last_special(as_last) if between.startswith(as_last) else "", key=len)
        # With no special token, it is what the turn ends with when it is the last, or else the next role's marker.
        return _shared_start(between, as_last) or between.rstrip(" ")

    def _through_last_special(self, text: str) -> str:
        """Empty unless one ends the text."""
        text = text.rstrip()
        return text if any(each.special and text.endswith(each.content) for each in self._added_in(text)) else ""

    def _between(self, chat: Chat, text: str, turn: int, end: int) -> str:
        return text[end : self._content_start(chat, text, turn + 1) if turn + 1 < len(chat.messages) else None]

    def _through_stop(self, between: str, preferred: str | None = None) -> str:
        """Up to the end of `preferred`, or else of the first special token, or else of the first other added one."""
        if preferred and preferred in between:
            return between[: between.index(preferred) + len(preferred)]
        first = min(self._added_in(between), key=lambda token: not token.special, default=None)
        return self._through_stop(between, first.content) if first else ""

    def _added_in(self, text: str) -> list[Any]:
        added = (self._added.get(each) for each in self._tokenizer.encode(text, add_special_tokens=False))
        return [token for token in added if token and token.content.strip() and token.content in text]

    @cached_property
    def _added(self) -> dict[int, Any]:
        return self._tokenizer.added_tokens_decoder

    @cached_property
    def stop_token(self) -> str | None:
        """The token that ends a plain reply in the middle of a conversation."""
        chat = Chat([{"role": role, "content": "a"} for role in ("user", "assistant", "user")], {})
        try:
            text = self._render(chat)
            between = self._between(chat, text, 1, self._content_end(chat, text, 1) or len(text))
        except InputError:  # It may demand a system message. Each turn is then looked at on its own.
            return None
        ending = self._through_stop(between, self._tokenizer.eos_token)
        tokens = (token.content for token in self._added.values() if ending.endswith(token.content))
        return max(tokens, key=len, default=None)

    def _content_start(self, chat: Chat, text: str, turn: int) -> int | None:
        content = chat.messages[turn]["content"]
        if isinstance(content, str):
            body = content.lstrip()  # inside the white space, which a template may trim
            content = content[: len(content) - len(body)] + _SENTINEL + body
        marked = self._render(_edited(chat, turn, {"content": content if isinstance(content, str) else _SENTINEL}))
        head, found, _ = marked.partition(_SENTINEL)
        return len(_shared_start(text, head)) if found else None

    def _content_end(self, chat: Chat, text: str, turn: int, prompt: bool = False) -> int | None:
        """After the message's content and its tool calls' arguments. None if the template shows neither."""
        _, found, tail = self._render(_edited(chat, turn, _marked(chat.messages[turn])), prompt).rpartition(_SENTINEL)
        if not found:
            return None
        return len(text) - len(tail if text.endswith(tail) else _shared_start(text[::-1], tail[::-1]))


def _shared_start(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071 (these are not paths)


def _edited(chat: Chat, turn: int, changes: Message) -> Chat:
    return chat._replace(messages=[*chat.messages[:turn], chat.messages[turn] | changes, *chat.messages[turn + 1 :]])


def _marked(message: Message) -> Message:
    def mark(value: Any) -> Any:
        if isinstance(value, str):
            return value.rstrip() + _SENTINEL + value[len(value.rstrip()) :]
        return value | {_SENTINEL: _SENTINEL} if isinstance(value, dict) else _SENTINEL

    # Some templates refuse a call that has content as well as reasoning.
    keeps_content = "tool_calls" in message and not message["content"]
    return _with_arguments(message, mark) | ({} if keeps_content else {"content": mark(message["content"])})


def _with_arguments(message: Message, change: Callable[[Any], Any]) -> Message:
    calls = [
        call | {"function": call["function"] | {"arguments": change(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


def _in_parts(chat: Chat) -> Chat:
    def parts(content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    return chat._replace(messages=[message | {"content": parts(message["content"])} for message in chat.messages])


def _as_string(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
