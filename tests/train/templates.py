"""Chat templates in the styles of several families, with « and » around what each should train.

The product is given a template without those marks. The tests render it with them, for the expected spans.
"""

import json
from functools import cache

from jinja2 import Environment
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from tests.train.texts import TEXT

TEMPLATES = {
    "chatml": """
{% if messages[0].role != 'system' %}<|im_start|>system\\nBe helpful.<|im_end|>\\n{% endif %}
{% for m in messages %}<|im_start|>{{ m.role }}\\n
{% if m.role == 'assistant' %}«{{ m.content }}<|im_end|>»{% else %}{{ m.content }}<|im_end|>{% endif %}\\n{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant\\n{% endif %}""",
    "llama3": """
{{ bos_token }}<|head|>system<|/head|>\\n\\n{% if tools %}{{ tools | tojson }}{% endif %}<|eot|>
{% for m in messages %}<|head|>{{ 'ipython' if m.role == 'tool' else m.role }}<|/head|>\\n\\n
{% if 'tool_calls' in m %}«<|python|>{{ m.tool_calls[0].function | tojson }}<|eom|>»
{% elif m.role == 'assistant' %}«{{ m.content | trim }}<|eot|>»
{% elif m.role == 'tool' %}{{ m.content | tojson }}<|eot|>{% else %}{{ m.content | trim }}<|eot|>{% endif %}{% endfor %}
{% if add_generation_prompt %}<|head|>assistant<|/head|>\\n\\n{% endif %}""",
    "qwen3": """
{% if tools %}<|im_start|>system\\n{{ tools | tojson }}<|im_end|>\\n{% endif %}{% set ns = namespace(query=0) %}
{% for m in messages %}{% if m.role == 'user' %}{% set ns.query = loop.index0 %}{% endif %}{% endfor %}
{% for m in messages %}{% if m.role == 'assistant' %}<|im_start|>assistant\\n«
{% set parts = m.content.split('</think>') %}
{% set thought = m.reasoning_content or (parts[0].split('<think>')[-1] if parts[1:] else '') %}
{% if loop.index0 > ns.query and (loop.last or thought) %}<think>\\n{{ thought | trim }}\\n</think>\\n\\n{% endif %}
{{ parts[-1].lstrip('\\n') }}
{% for call in m.tool_calls %}<tool_call>\\n{{ call.function | tojson }}\\n</tool_call>{% endfor %}<|im_end|>»\\n
{% elif m.role == 'tool' %}<|im_start|>user\\n<tool_response>{{ m.content }}</tool_response><|im_end|>\\n
{% else %}<|im_start|>{{ m.role }}\\n{{ m.content }}<|im_end|>\\n{% endif %}{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant\\n{% endif %}""",
    "gemma3": """
{{ bos_token }}{% set system = messages[0].content + '\\n\\n' if messages[0].role == 'system' else '' %}
{% for m in messages[(1 if system else 0):] %}
{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('Roles must alternate') }}{% endif %}
{% if m.role == 'user' %}<turn>user\\n{{ system if loop.first else '' }}{{ m.content | trim }}</turn>\\n
{% else %}<turn>model\\n«{{ m.content | trim }}</turn>»\\n{% endif %}{% endfor %}
{% if add_generation_prompt %}<turn>model\\n{% endif %}""",
    "mistral": """
{{ bos_token }}{% set last = messages | selectattr('role', 'eq', 'user') | list | last %}{% for m in messages %}
{% if m.role == 'user' %}{% if m is sameas last and tools %}[TOOLS]{{ tools | tojson }}{% endif %}[INST]
{% if m is sameas last and messages[0].role == 'system' %}{{ messages[0].content }}\\n\\n{% endif %}
{{ m.content }}[/INST]
{% elif m.tool_calls %}«[CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}{{ eos_token }}»
{% elif m.role == 'assistant' %}« {{ m.content | trim }}{{ eos_token }}»
{% elif m.role == 'tool' %}[RESULTS]{{ m.content }}[/RESULTS]{% endif %}{% endfor %}""",
    "gpt-oss": """
<|start|>system<|message|>Be brief.<|end|>{% for m in messages %}{% if m.tool_calls %}
{% set f = m.tool_calls[0].function %}
<|start|>assistant« to={{ f.name }}<|channel|>commentary<|message|>{{ f.arguments | tojson }}<|call|>»
{% elif m.role == 'assistant' and loop.last and not add_generation_prompt %}<|start|>assistant«
{% if m.reasoning_content %}<|channel|>analysis<|message|>{{ m.reasoning_content }}<|end|><|start|>assistant{% endif %}
<|channel|>final<|message|>{{ m.content }}<|return|>»
{% elif m.role == 'assistant' %}<|start|>assistant«<|channel|>final<|message|>{{ m.content }}<|end|>»
{% else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}
{% if add_generation_prompt %}<|start|>assistant{% endif %}""",
    "phi3": """
{% for m in messages %}<|{{ m.role }}|>\\n
{% if m.role == 'assistant' %}«{{ m.content }}<|end|>»{% else %}{{ m.content }}<|end|>{% endif %}\\n{% endfor %}
{% if add_generation_prompt %}<|assistant|>\\n{% else %}{{ eos_token }}{% endif %}""",
    "r1": """
{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}
<|assistant|>«{{ m.content.split('</think>')[-1] }}{{ eos_token }}»
{% else %}<|user|>{{ m.content }}{% endif %}{% endfor %}
{% if add_generation_prompt %}<|assistant|><think>\\n{% endif %}""",
    # These two end a turn with the next role's marker, which the last turn needs too.
    "glm": """
{% for m in messages %}<|{{ m.role }}|>{% if not loop.first and loop.previtem.role == 'assistant' %}»{% endif %}\\n
{% if m.role == 'assistant' %}«{% endif %}{{ m.content }}
{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}{% endfor %}
{% if add_generation_prompt %}<|assistant|>\\n{% endif %}
{% if marked and messages[-1].role == 'assistant' %}
<|{{ 'tool' if messages[-1].tool_calls else 'user' }}|>»{% endif %}""",
    "plain": """
{% for m in messages %}\\n\\n{{ m.role }}:{% if not loop.first and loop.previtem.role == 'assistant' %}»{% endif %}
{% if m.role == 'assistant' %}«{% endif %} {{ m.content | trim }}{% endfor %}
{% if add_generation_prompt %}\\n\\nassistant:{% endif %}
{% if marked and messages[-1].role == 'assistant' %}\\n\\nuser:»{% endif %}""",
    "lines": """
{% for m in messages %}{{ m.role }}:
{% if m.role == 'assistant' %}« {{ m.content | trim }};\\n»{% else %} {{ m.content }}\\n{% endif %}{% endfor %}
{% if add_generation_prompt %}assistant:{% endif %}""",
}
WITH_TOOLS = ("llama3", "qwen3", "mistral", "gpt-oss", "glm")
_SPECIAL = """<s> </s> <|im_start|> <|im_end|> <|head|> <|/head|> <|eot|> <|eom|> <|python|> <turn> </turn>
[INST] [/INST] [CALLS] [RESULTS] [/RESULTS] <|start|> <|end|> <|message|> <|channel|> <|call|> <|return|>
<|user|> <|assistant|> <|system|> <|tool|>"""


def template(style, marked=False):
    """Line breaks in the table are only for reading. A backslash and n is one in the output."""
    source = TEMPLATES[style].replace("\n", "").replace("'\\n", "'\0").replace("\0\\n", "\0\0")
    source = source.replace("\\n", "{{ '\\n' }}").replace("\0", "\\n")
    return source if marked else source.replace("«", "").replace("»", "")


def expected(style, messages, tools=None):
    """The text, and which of its characters are trained."""
    environment = Environment()
    environment.filters["tojson"] = json.dumps
    tokens = dict(bos_token="<s>", eos_token="</s>")
    marked = environment.from_string(template(style, True)).render(messages=messages, tools=tools, marked=1, **tokens)
    text, trained, inside = "", [], False
    for character in marked:
        if character in "«»":
            inside = character == "«"
        else:
            text += character
            trained.append(inside)
    return text, trained


@cache
def _engine():
    engine = Tokenizer(models.BPE())
    engine.pre_tokenizer, engine.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=268, initial_alphabet=alphabet, show_progress=False)
    engine.train_from_iterator([TEXT[:5000]], trainer)
    engine.add_special_tokens(_SPECIAL.split())
    engine.add_tokens(
        [AddedToken(tag, special=False) for tag in ("<think>", "</think>", "<tool_call>", "</tool_call>")]
    )
    begin = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", engine.token_to_id("<s>"))])
    engine.post_processor = processors.Sequence([processors.ByteLevel(trim_offsets=True), begin])
    return engine


def chat_tokenizer(style="chatml"):
    """Of under 300 tokens. It begins a text with <s>."""
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=_engine(), bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = style and template(style)
    return tokenizer


def labelled(style, messages, tools=None):
    """The tokens and labels of a chat, from each token's own decoded text."""
    tokenizer, (text, trained) = chat_tokenizer(style), expected(style, messages, tools)
    ids = tokenizer.encode(text, add_special_tokens=False)
    labels, at = [], 0
    for token in ids:
        size = len(tokenizer.decode([token]))
        labels.append(token if any(trained[at : at + size]) else -100)
        at += size
    assert at == len(text)
    return ids, labels


def turns(*contents, system=None):
    messages = [{"role": ("user", "assistant")[index % 2], "content": each} for index, each in enumerate(contents)]
    return [{"role": "system", "content": system}, *messages] if system else messages
