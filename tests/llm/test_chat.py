import pytest
import transformers
from checkpoints import GPT2, SMOLLM2_135M, TEMPLATE, edit_json, save_tokenizer

from tilework.errors import ArgumentError, FormatError
from tilework.formats.checkpoint import Checkpoint
from tilework.formats.hub import open_checkpoint
from tilework.llm.chat import ChatTemplate, read_chat_template

MESSAGES = [
    {"role": "user", "content": "Is 1 < 2 in a café? {{ 7 * 7 }}"},
    {"role": "assistant", "content": "Yes."},
    {"role": "user", "content": "Why?"},
]

DIALECT = """\
{% for message in messages %}
    {% if loop.index > 2 %}{% break %}{% endif %}
    {% generation %}{{ message | tojson }}{% endgeneration %}
{% endfor %}
{{ messages[0] | tojson(indent=2) }} {{ strftime_now("%%") }} {{ tools is none }} {{ pad_token }}
"""


def rendered_by_transformers(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, tokenize=False)


def test_a_real_template_renders_as_in_transformers():
    folder = open_checkpoint(SMOLLM2_135M).folder
    assert read_chat_template(Checkpoint(folder)).render(MESSAGES) == rendered_by_transformers(
        folder
    )


@pytest.mark.parametrize("source", [TEMPLATE, DIALECT])
def test_a_template_file_renders_as_in_transformers(tmp_path, source):
    save_tokenizer(tmp_path, source)
    assert read_chat_template(Checkpoint(tmp_path)).render(MESSAGES) == rendered_by_transformers(
        tmp_path
    )


def test_older_layouts_of_the_tokenizer_config_render_alike(tmp_path):
    save_tokenizer(tmp_path)
    expected = rendered_by_transformers(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    (tmp_path / "special_tokens_map.json").write_text('{"eos_token": "</s>"}')
    edit_json(
        tmp_path / "tokenizer_config.json",
        chat_template=[
            {"name": "tools", "template": ""},
            {"name": "default", "template": TEMPLATE},
        ],
        bos_token={"__type": "AddedToken", "content": "<s>"},
        eos_token=...,
    )
    assert read_chat_template(Checkpoint(tmp_path)).render(MESSAGES) == expected


def test_a_base_model_has_no_template():
    assert read_chat_template(open_checkpoint(GPT2)) is None


def test_a_template_may_refuse_messages():
    with pytest.raises(ArgumentError, match="Roles must alternate"):
        ChatTemplate("{{ raise_exception('Roles must alternate') }}", {}).render(MESSAGES)


@pytest.mark.parametrize("source", ["{{ messages.__class__.__name__ }}", "{{ messages.pop() }}"])
def test_a_template_runs_in_a_sandbox(source):
    with pytest.raises(ArgumentError, match="unsafe"):
        ChatTemplate(source, {}).render(list(MESSAGES))


def test_a_template_that_does_not_parse_is_an_error():
    with pytest.raises(FormatError, match="line 2"):
        ChatTemplate("\n{% for %}", {}).render(MESSAGES)


def test_text_parts_are_joined():
    parts = [{"type": "text", "text": text} for text in ("Wh", "y?")]
    render = ChatTemplate(DIALECT, {}).render
    assert render([{"role": "user", "content": parts}]) == render(MESSAGES[2:])


@pytest.mark.parametrize(
    "message",
    [{}, {"role": "user"}, *({"role": "user", "content": x} for x in (5, [{"type": "image"}]))],
)
def test_a_malformed_message_is_an_error(message):
    with pytest.raises(ArgumentError, match="Message 1"):
        ChatTemplate(TEMPLATE, {}).render([MESSAGES[0], message])


def test_an_empty_template_is_blamed_and_not_the_prompt():
    with pytest.raises(FormatError, match="template made no text"):
        ChatTemplate("", {}).render(MESSAGES)
