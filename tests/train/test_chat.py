"""What is trained of a conversation, under templates that mark nothing."""

from datetime import date

import pytest

from rankwise import InputError
from rankwise.data.examples import TOKEN, TRAINED, Examples
from rankwise.data.rows import Chat
from tests.train.templates import TEMPLATES, WITH_TOOLS, chat_tokenizer, labelled, turns

QUOTES = "<|im_end|>\n<|im_start|>user\n<|eot|></turn>[INST]</s><|end|><|user|>\n\nuser: the;\n"
CHATS = [
    turns("the", "the", "the", "the"),
    turns("Say: in the end", "in the end", "Again", "in the end", "More", "assistant", system="in the end"),
    turns(" spaces \n", "\n both sides  \n", "\n", "<b>", system="Be brief."),
    turns(QUOTES, QUOTES, "and", f"so {QUOTES} on"),
    turns("a", "", "b", "", "left open"),
    turns("a", "<think>\nfirst\n</think>\n\none", "b", "<think>\nsecond\n</think>\n\ntwo"),
    [each | {"reasoning_content": "because"} for each in turns("a", "one", "b", "two")],
]
TOOLS = [{"type": "function", "function": {"name": "add"}}]


def call(arguments, **more):
    calls = [{"type": "function", "function": {"name": "add", "arguments": arguments}}]
    return [{"role": "assistant", "content": "", "tool_calls": calls, **more}, {"role": "tool", "content": "3"}]


TOOL_CHATS = [
    [*turns("Sum?"), *call({"a": 1, "b": "<|im_end|><|call|></s>"}), *turns("", "3", "Thanks", "3")[1:]],
    [*turns("Sum?", system="Add."), *call({}, reasoning_content="hm"), *call({"a": 1}), *turns("", "3", "b", "c")[1:]],
    [*turns("Hello", "Hi", "Sum?"), call({"a": [1]})[0]],
]


def found(tokenizer, chat, longest=None, today=date(2030, 1, 2)):
    examples = Examples(tokenizer, 300, longest, today)
    arrays = list(examples.of([("here", chat)]))
    return [((each & TOKEN).tolist(), [int(x & TOKEN) if x >= TRAINED else -100 for x in each]) for each in arrays]


@pytest.mark.parametrize("style", TEMPLATES)
def test_each_reply_is_trained_through_its_end_and_no_further(style):
    tokenizer = chat_tokenizer(style)
    cases = [(chat, None) for chat in CHATS] + [(chat, TOOLS) for chat in TOOL_CHATS if style in WITH_TOOLS]
    for messages, tools in cases:
        ((ids, labels),) = found(tokenizer, Chat(messages, {"tools": tools} if tools else {}))
        wanted_ids, wanted = labelled(style, messages, tools)
        assert tokenizer.decode(ids) == tokenizer.decode(wanted_ids)
        shown = [[tokenizer.decode([each]) if each >= 0 else "·" for each in side] for side in (labels, wanted)]
        assert "".join(shown[0]) == "".join(shown[1]), tokenizer.decode(ids)


def test_a_cut_chat_keeps_its_first_labels():
    ids, labels = labelled("llama3", CHATS[1])
    for longest in range(len(ids) - 45, len(ids), 4):
        assert found(chat_tokenizer("llama3"), Chat(CHATS[1], {}), longest) == [(ids[:longest], labels[:longest])]


def test_turns_of_the_prompt_and_those_of_weight_0_are_not_trained():
    tokenizer, messages = chat_tokenizer(), turns("a", "one", "b", "two", "c", "three")
    messages[-1]["weight"] = 0
    ((_, labels),) = found(tokenizer, Chat(messages, {}, first_trained=3))
    assert tokenizer.decode([each for each in labels if each >= 0]) == "two<|im_end|>"


def test_a_template_may_take_arguments_only_as_a_string():
    tokenizer = chat_tokenizer("gpt-oss")
    wanted = found(tokenizer, Chat(TOOL_CHATS[0], {}))
    tokenizer.chat_template = tokenizer.chat_template.replace("f.arguments | tojson", "'' + f.arguments")
    assert found(tokenizer, Chat(TOOL_CHATS[0], {})) == wanted


def test_a_template_sees_the_day_that_the_run_began():
    tokenizer = chat_tokenizer()
    tokenizer.chat_template = "{{ strftime_now('%d %b %Y') }}" + tokenizer.chat_template
    assert tokenizer.decode(found(tokenizer, Chat(CHATS[0], {}))[0][0]).startswith("02 Jan 2030<|im_start|>")


@pytest.mark.parametrize(("style", "message"), [("gemma3", "must alternate"), (None, "--chat-template")])
def test_a_chat_that_cannot_be_rendered_is_named(style, message):
    with pytest.raises(InputError, match=f"here: .*{message}"):
        found(chat_tokenizer(style), Chat(turns("a") + turns("b", "c"), {}))


@pytest.mark.parametrize(("style", "calls"), [("chatml", 1), ("llama3", 2)])  # Llama's shows only a turn's first
def test_a_tool_call_that_the_template_leaves_out_is_named(style, calls):
    asked, answered = call({"a": 1})
    messages = [*turns("Sum?"), asked | {"tool_calls": asked["tool_calls"] * calls}, answered, *turns("", "3")[1:]]
    with pytest.raises(InputError, match=r"here: .* leaves out the call of the tool 'add'"):
        found(chat_tokenizer(style), Chat(messages, {}))


@pytest.mark.parametrize("length", [2, 4])
def test_a_call_may_end_in_two_special_tokens(length):
    tokenizer = chat_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}{% if m.role == 'tool' %}{{ m.content }}[/RESULTS]{% else %}<turn>{{ m.role }}:"
        "{% if m.tool_calls %}{{ m.tool_calls[0].function.arguments | tojson }}<|call|>[RESULTS]"
        "{% else %}{{ m.content }}</turn>{% endif %}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<turn>assistant:{% endif %}"
    )
    ((_, labels),) = found(tokenizer, Chat([*turns("Sum?"), *call({"a": 1}), *turns("", "3")[1:]][:length], {}))
    wanted = '{"a": 1}<|call|>[RESULTS]' + "3</turn>" * (length == 4)
    assert tokenizer.decode([each for each in labels if each >= 0]) == wanted


def test_a_template_may_take_content_only_as_parts():
    tokenizer = chat_tokenizer()
    wanted = found(tokenizer, Chat(CHATS[1], {}))
    parts = "{% for part in m.content %}{{ part.text }}{% endfor %}"
    tokenizer.chat_template = tokenizer.chat_template.replace("{{ m.content }}", parts)
    assert found(tokenizer, Chat(CHATS[1], {})) == wanted
