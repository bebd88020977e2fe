"""Small chat templates, each with the habits of one family of models."""

from dataclasses import dataclass

import tokenizers
import transformers

SPECIALS = [
    "<eos>",
    "<bos>",
    "<start>",
    "<end>",
    "<user>",
    "<bot>",
    "<result>",
    "<calls>",
    "<body>",
    "<call>",
    "<done>",
]


@dataclass(frozen=True)
class Family:
    source: str
    arguments: str = "mapping"  # the form that it needs; "either", or "" where it has no tools
    reasoning: str = "none"  # which it writes: that of the "last" turn, of turns "since" the last question, or "none"
    parts: bool = False
    writes_system: bool = True
    writes_text_with_calls: bool = True
    final_markers: tuple = ("<end>",)


_THOUGHT = (
    "{% set text = m.content or '' %}{% set thought = m.reasoning_content or '' %}"
    "{% if '</think>' in text %}{% set thought = text.split('</think>')[0].split('<think>')[-1] %}"
    "{% set text = text.split('</think>')[-1].lstrip('\\n') %}{% endif %}"
)
_LAST_QUESTION = (
    "{% set seen = namespace(question=-1) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set seen.question = loop.index0 %}{% endif %}{% endfor %}"
)
_TOOLS = "{% for tool in tools or [] %}{{ tool | tojson }};{% endfor %}"

FAMILIES = {
    "qwen": Family(
        _LAST_QUESTION + _TOOLS + "{% for m in messages %}{% if m.role == 'assistant' %}" + _THOUGHT + "<start>bot:"
        "{% if loop.index0 > seen.question and (loop.last or thought) %}"
        "{{ '<think>\\n' + thought.strip('\\n') + '\\n</think>\\n\\n' }}{% endif %}{{ text }}"
        "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function.name }} "
        "{{ call.function.arguments if call.function.arguments is string else call.function.arguments | tojson }}"
        "</tool_call>{% endfor %}{% else %}<start>{{ m.role }}:{{ m.content }}{% endif %}{{ '<end>\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<start>bot:{% endif %}",
        arguments="either",
        reasoning="since",
    ),
    "llama": Family(
        "{{ bos_token }}Date: {{ strftime_now('%d %b %Y') if strftime_now is defined else '1 May 2020' }}" + _TOOLS
        + "{% for m in messages %}<start>{{ m.role }}<body>{% if 'tool_calls' in m %}{% for call in m.tool_calls %}"
        "[{{ call.function.name }}: {{ call.function.arguments | tojson }}]{% endfor %}"
        "{% elif m.role == 'tool' %}{{ m.content | tojson }}{% else %}{{ m.content | trim }}{% endif %}<end>"
        "{% endfor %}{% if add_generation_prompt %}<start>assistant<body>{% endif %}",
        writes_text_with_calls=False,
    ),
    "gemma": Family(
        "{{ bos_token }}{% set has_system = messages[0].role == 'system' %}"
        "{% for m in messages[1 if has_system else 0:] %}"
        "{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('Take turns.') }}{% endif %}"
        "<start>{{ 'model' if m.role == 'assistant' else m.role }}:{% if loop.first and has_system %}"
        "{{ messages[0].content }} | {% endif %}{% if m.content is string %}{{ m.content | trim }}"
        "{% else %}{% for part in m.content %}{{ part.text | trim }}{% endfor %}{% endif %}{{ '<end>\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<start>model:{% endif %}",
        arguments="",
        parts=True,
    ),
    "mistral": Family(  # no generation prompt, and the system prompt only before an open question
        "{{ bos_token }}{% set questions = messages | selectattr('role', 'equalto', 'user') | list %}"
        "{% for m in messages %}{% if m.role == 'user' %}{% if m == questions[-1] %}" + _TOOLS + "{% endif %}<user>"
        "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}{{ m.content }}<bot>"
        "{% elif m.tool_calls %}<calls>{{ m.tool_calls | map(attribute='function') | list | tojson }}{{ eos_token }}"
        "{% elif m.role == 'assistant' %}{{ m.content + eos_token }}"
        "{% elif m.role == 'tool' %}<result>{{ m.content }}<done>{% endif %}{% endfor %}",
        writes_system=False,
        writes_text_with_calls=False,
        final_markers=("<eos>",),
    ),
    "deepseek": Family(  # no header after a result, and a generation prompt that opens a thought
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}"
        "{% if loop.previtem.role != 'tool' %}<bot>{% endif %}{{ (m.content + '').split('</think>')[-1] }}"
        "{% for call in m.tool_calls or [] %}<calls>{{ call.function.name + '\\n' + call.function.arguments }}<call>"
        "{% endfor %}{{ eos_token }}{% elif m.role == 'tool' %}<result>{{ m.content }}<done>"
        "{% else %}{{ '<user>' if m.role == 'user' else '' }}{{ m.content }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt and messages[-1].role != 'tool' %}{{ '<bot><think>\\n' }}{% endif %}",
        arguments="string",
        final_markers=("<eos>",),
    ),
    "glm": Family(  # no end marker
        _LAST_QUESTION + _TOOLS + "{% for m in messages %}{% if m.role == 'assistant' %}" + _THOUGHT + "<bot>"
        "<think>{{ thought.strip() if loop.index0 > seen.question else '' }}</think>"
        "{% if text.strip() %}{{ '\\n' + text.strip() }}{% endif %}{% for call in m.tool_calls or [] %}"
        "<tool_call>{{ call.function.name }}{% for key, value in call.function.arguments.items() %}"
        " {{ key }}={{ value | tojson }}{% endfor %}</tool_call>{% endfor %}"
        "{% else %}{{ {'tool': '<result>', 'user': '<user>'}.get(m.role, '<start>') }}{{ m.content }}{% endif %}"
        "{% endfor %}{% if add_generation_prompt %}<bot>{% endif %}",
        reasoning="since",
        final_markers=(),
    ),
    "gpt-oss": Family(  # channels, three end markers, and a result that repeats its tool's name
        "<start>system<body>{{ strftime_now('%Y-%m-%d') }}" + _TOOLS + "<end>{% set last = namespace(tool='') %}"
        "{% for m in messages %}{% if m.role == 'assistant' %}{% if loop.last and 'thinking' in m %}"
        "<start>assistant analysis<body>{{ m.thinking }}<end>{% endif %}{% if 'tool_calls' in m %}"
        "{% for call in m.tool_calls %}{% set last.tool = call.function.name %}<start>assistant to={{ last.tool }}"
        "<body>{{ call.function.arguments | tojson }}<call>{% endfor %}{% else %}<start>assistant final<body>"
        "{{ m.content }}{{ '<done>' if loop.last and not add_generation_prompt else '<end>' }}{% endif %}"
        "{% else %}<start>{{ last.tool if m.role == 'tool' else m.role }}<body>{{ m.content }}<end>{% endif %}"
        "{% endfor %}{% if add_generation_prompt %}<start>assistant{% endif %}",
        reasoning="last",
        writes_text_with_calls=False,
        final_markers=("<done>", "<call>"),
    ),
}  # fmt: skip


def chat_tokenizer(family, sentencepiece=False):
    """It adds a BOS, which no chat may gain. Some of its tokens span a space, and so the edge of a turn."""
    space = "▁" if sentencepiece else "Ġ"
    alphabet = (
        ["\n", "▁", *map(chr, range(33, 127))] if sentencepiece else tokenizers.pre_tokenizers.ByteLevel.alphabet()
    )
    merges = [(space, "A"), (space, "U"), (space, "a"), ("a", "b")]
    symbols = [*SPECIALS, *sorted(alphabet), *map("".join, merges)]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({text: n for n, text in enumerate(symbols)}, merges))
    if sentencepiece:
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        backend.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first", split=False)
    else:
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(SPECIALS)
    backend.post_processor = tokenizers.processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<eos>", bos_token="<bos>", chat_template=FAMILIES[family].source
    )
