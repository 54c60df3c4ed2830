"""Checkpoints for tests: tiny random ones that transformers saves, and real ones by name."""

import json

import safetensors.torch
import tokenizers
import torch
import transformers

SMOLLM2_135M = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
GPT2 = "openai-community/gpt2"

START, END, VOCABULARY = 256, 257, 259
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def save_tokenizer(folder, chat_template=TEMPLATE):
    """One token for each byte, and a start token before every prompt."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>", "<pad>"])
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", START)]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=chat_template
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


TINY_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
}


def save_decoder(folder, model_type, dtype=torch.float32, shard_size="1GB", **settings):
    config_class = transformers.CONFIG_MAPPING[model_type]
    settings = TINY_SIZES | {"pad_token_id": None} | settings
    return _save(folder, config_class, settings, dtype, shard_size)


def save_llama(folder, dtype=torch.float32, shard_size="1GB", **settings):
    return save_decoder(folder, "llama", dtype, shard_size, **settings)


def save_gpt2(folder, dtype=torch.float32, shard_size="1GB", **settings):
    defaults = {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 256}
    return _save(folder, transformers.GPT2Config, defaults | settings, dtype, shard_size)


def _save(folder, config_class, settings, dtype, shard_size):
    config = config_class(vocab_size=VOCABULARY, bos_token_id=START, eos_token_id=END, **settings)
    return save_random(folder, config, dtype, shard_size)


def save_random(folder, config, dtype=torch.float32, shard_size="1GB"):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    # Fresh biases are 0, norms 1 and attention all but uniform, which would hide mistakes.
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    save_tokenizer(folder)
    return folder


def edit_json(path, **changes):
    """Set keys, or remove those that are given as `...`."""
    values = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in values.items() if value is not ...}))


def edit_tensors(folder, edit):
    """Replace a one-file checkpoint's tensors with what `edit` makes of them."""
    path = folder / "model.safetensors"
    tensors = edit(safetensors.torch.load(path.read_bytes()))
    path.write_bytes(safetensors.torch.save(tensors, {"format": "pt"}))


def random_tokens(count, seed=0):
    return torch.randint(256, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def reference_model(name, dtype=torch.float32):
    # PyTorch's grouped product refuses experts of odd sizes.
    options = {"dtype": dtype, "experts_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_pretrained(name, **options).eval()


@torch.no_grad()
def reference_logits(model, tokens):
    return model(torch.tensor([tokens])).logits[0].float().numpy()


def reference_greedy(model, tokens, count):
    ids = torch.tensor([tokens])
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False
    )
    return output[0, len(tokens) :].tolist()


def mean_kl(reference, other):
    p, q = (torch.from_numpy(logits).double().log_softmax(-1) for logits in (reference, other))
    return float((p.exp() * (p - q)).sum(-1).mean())
