"""A chat template is a stranger's code, and the messages are another stranger's text."""

import json

import jinja2.sandbox
import pytest
import tokenizers
from fuzzing import campaign

from tilework.errors import ArgumentError, FormatError
from tilework.formats.checkpoint import Checkpoint
from tilework.llm.chat import ChatTemplate
from tilework.llm.conversation import Chat
from tilework.llm.tokenizer import Tokenizer

MESSAGES = [{"role": "user", "content": "Hello, world"}]
FOREVER = "{% for a in range(99999) %}{% for b in range(99999) %}BODY{% endfor %}{% endfor %}"


def doubling(start, step):
    setting = f"{{% set n = namespace(x={start}) %}}"
    return f"{setting}{{% for _ in range(99) %}}{{% set n.x = {step} %}}{{% endfor %}}{{{{ n.x }}}}"


ENDLESS = [
    FOREVER.replace("BODY", ""),
    FOREVER.replace("BODY", "x" * 10_000),
    "{% for a in range(99999) %}{% for b in range(99999) if false %}{% endfor %}{% endfor %}",
    "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(99) }}",
    *(doubling("'x'", step) for step in ["n.x ~ n.x", "n.x + n.x", "[n.x, n.x]", "(n.x, n.x)"]),
    *(doubling("'x'", step) for step in ["{1: n.x, 2: n.x}", "dict(a=n.x, b=n.x)", "n.x|tojson"]),
    doubling("3", "n.x * n.x"),
    doubling("[1]", "n.x + n.x"),
    *(
        f"{{% set s = 'x' * 99999 %}}{{{{ {expression} }}}}"
        for expression in [
            "s * 99999",
            "99999999999 * [0]",
            "9 ** 9999999999",
            "s.center(9999999999)",
            "s|center(width=9999999999)",
            "(s|safe).ljust(9999999999)",
            "s.encode().zfill(9999999999)",
            "s.replace('', s)",
            "s|replace('x', s)",
            "s.translate({120: s})",
            "s.join(s)",
            "range(99999)|map('string')|join(s)",
            "range(99999)|map('center', 99999)|list",
            "'%9999999999s' % s",
            "'%*s'|format(9999999999, s)",
            "'%((a))9999999999s' % {'(a)': 1}",
            "'{:9999999999}'.format(s)",
            "'{0:{1}}'.format(s, 9999999999)",
            "('{0}' * 99999).format(s)",
            "[0]|batch(9999999999, 0)|list",
            "[0]|slice(9999999999)|list",
            "[0]|tojson(indent=9999999999)",
            "5|round(-999999999)",
        ]
    ),
]


@pytest.mark.parametrize("source", ENDLESS, ids=range(len(ENDLESS)))
def test_a_template_without_end_is_stopped(source, monkeypatch):
    monkeypatch.setattr("tilework.llm.sandbox._SECONDS", 0.1)

    def attempt(rng):
        with pytest.raises(FormatError, match="takes more"):
            ChatTemplate(source, {}).render(MESSAGES)

    assert campaign(attempt, [0], seconds=5, memory=1 << 29).faults == {}


@pytest.mark.parametrize(
    "source",
    ["{% break %}", "{{ " + "(" * 5000, "{% for a in b %}" * 30 + "{% endfor %}" * 30, "x" * 10**6],
    ids=["break", "brackets", "blocks", "long"],
)
def test_a_template_that_cannot_be_compiled_is_an_error(source):
    with pytest.raises(FormatError, match="template is wrong"):
        ChatTemplate(source, {}).render(MESSAGES)


def test_metering_changes_no_text():
    source = """
    {% macro tag(name) %}<{{ name }}>{{ caller() if caller }}{% endmacro %}
    {% set ns = namespace(all=[], n=0) %}{% set a, b = (1, 2) %}
    {% for m in messages[::-1] if m.role in ['user', 'tool'] %}
      {% set ns.all = ns.all + [m.content.split(', ')[-1]|upper] %}
      {% call tag(loop.index ~ '/' ~ loop.length) %}{{ m.content[1:]|indent(2, true) }}{% endcall %}
      {% for key, value in m.items() %}{{ '%s=%3d' % (key, value|length) }}{% endfor %}
    {% else %}none{% endfor %}
    {% for x in [[1, [2]], 3] recursive %}{{ loop(x) if x is iterable else x ** b }}{% endfor %}
    {% set block | trim %} {{ '{:>4}{name}'.format(a, name=ns.all|join('+')) }} {% endset %}
    {% filter replace('O', '0') %}{{ block }}{% endfilter %} {{ '-'.join(ns.all|map('lower')) }}
    {{ messages|selectattr('role', 'eq', 'user')|map(attribute='content')|first }} {{ 7 % 4 * 2 }}
    {{ missing|default('d') }} {{ [missing]|length }} {{ 2.567|round(2) }} {{ '%s!'|format(a) }}
    """
    plain = jinja2.sandbox.ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    expected = plain.from_string(source).render(messages=MESSAGES)
    assert ChatTemplate(source, {}).render(MESSAGES) == expected


def test_a_long_conversation_may_be_copied_at_each_turn():
    source = """{% set ns = namespace(text='') %}{% for m in messages %}
        {% set ns.text = ns.text ~ m.role ~ m.content.replace('a', 'b') %}{% endfor -%}
        {{ ns.text }}"""
    text = ChatTemplate(source, {}).render([{"role": "user", "content": "a" * 4000}] * 500)
    assert text == ("user" + "b" * 4000) * 500


def chat(folder, expression):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({x: i for i, x in enumerate(alphabet)}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<|user|>", "<|end|>"])
    backend.save(str(folder / "tokenizer.json"))
    turn = "{{ '<|' + m.role + '|>' }}{{ " + expression + " }}<|end|>"
    template = ChatTemplate("{% for m in messages %}" + turn + "{% endfor %}", {})
    tokenizer = Tokenizer(Checkpoint(folder), template)
    encode = Chat(template, tokenizer).encode
    return lambda content: encode([{"role": "user", "content": content}], {}), tokenizer


@pytest.mark.parametrize(
    ("expression", "content", "expected"),
    [
        ("m.content.replace('<think>', '')", "<|e<think>nd|>", "<|end|>"),
        ("m.content.split('/no_think')|join", "a</no_think|end|>", "a<|end|>"),
        ("m.content|lower", "<|END|>", "<|end|>"),
        ("m.content.split('</think>')[-1]", "a < b</think>c < d", "c < d"),
        ("m.content|tojson(true)", "é < [", json.dumps("é < [")),
    ],
)
def test_a_template_joins_no_special_token_out_of_a_message(
    tmp_path, expression, content, expected
):
    encode, tokenizer = chat(tmp_path, expression)
    first, *tokens, last = encode(content)
    assert (first, last) == (256, 257) and max(tokens) < 256
    assert tokenizer.decode(tokens) == expected


def test_a_joined_token_that_cannot_be_kept_as_text_is_refused(tmp_path):
    encode, _ = chat(tmp_path, "m.content|lower|tojson(true)")
    with pytest.raises(ArgumentError, match="makes a special token"):
        encode("<|END|>")
