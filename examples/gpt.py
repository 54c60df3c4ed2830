"""Train a small GPT from scratch on the characters of a text, and let it write.

    python examples/gpt.py [TEXT_FILE] [--steps N] [--precision bf16] [--device opencl]

Without a file it learns from Tilework's own documentation.
"""

import argparse
import time
from pathlib import Path

import numpy as np

import tilework as tw
from tilework import nn, optim

BATCH, CONTEXT, WIDTH, HEADS, LAYERS = 16, 64, 128, 4, 4


class Block(nn.Module):
    def __init__(self):
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.attention = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH), nn.Dropout(0.1)
        )

    def __call__(self, x):
        normed = self.attention_norm(x)
        x = x + self.attention(normed, normed, normed, is_causal=True)[0]
        return x + self.mlp(self.mlp_norm(x))


class GPT(nn.Module):
    def __init__(self, vocabulary):
        self.tokens, self.positions = nn.Embedding(vocabulary, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm = nn.LayerNorm(WIDTH)
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.05)

    def __call__(self, ids):
        """The logits [batch, CONTEXT, vocabulary], from the table that also embeds."""
        x = self.blocks(self.tokens(ids) + self.positions.weight)
        return nn.linear(self.norm(x), self.tokens.weight)


def loss_of(model, windows):
    """Each character of windows[batch, CONTEXT + 1] is predicted from those before it."""
    logits = model(windows[:, :-1])
    return nn.cross_entropy(logits.reshape(-1, logits.shape[-1]), windows[:, 1:].flatten())


def windows_of(ids, count):
    starts = tw.random.integers(len(ids) - CONTEXT, size=(count, 1))
    return ids[starts + tw.arange(CONTEXT + 1)]


def train(model, ids, steps, precision):
    split = len(ids) * 9 // 10
    seen, held_out = ids[:split], windows_of(ids[split:], 4 * BATCH)
    schedule = optim.warmup(optim.cosine(4e-3, steps - steps // 10), steps // 10)
    undecayed = {"params": lambda name, x: x.ndim < 2, "weight_decay": 0}
    optimizer = optim.AdamW(model, schedule, (0.9, 0.99), weight_decay=0.1, groups=[undecayed])
    evaluate = tw.jit(loss_of)

    @tw.jit(precision=precision)
    def step(ids):
        loss, gradients = tw.value_and_grad(loss_of)(model, windows_of(ids, BATCH))
        optimizer.step(optim.clip_grad_norm(gradients, 1.0))
        return loss

    start = time.perf_counter()
    for number in range(1, steps + 1):
        loss = step(seen)
        if number in (1, steps) or number % 100 == 0:
            score, seconds = evaluate(model.eval(), held_out), time.perf_counter() - start
            print(f"step {number}: loss {loss:.3f}, held out {score:.3f}, {seconds:.0f} s")
            model.train()


@tw.jit
def extend(model, window, temperature=0.7):
    """`window` without its first character, and with one more that the model has drawn."""
    logits = model(window[None])[0, -1]
    drawn = tw.random.choice(len(logits), size=1, p=nn.softmax(logits / temperature))
    return tw.concat([window[1:], drawn])


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text", nargs="?", type=Path, help="a file in UTF-8")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--device")
    options = parser.parse_args()
    files = [options.text] if options.text else sorted(Path(__file__).parents[1].glob("docs/*.md"))
    try:
        text = "".join(file.read_text("utf-8") for file in files)
    except (OSError, UnicodeError) as error:
        parser.error(str(error))
    if len(text) < 11 * CONTEXT or options.steps < 1:
        parser.error(f"Give a text of {11 * CONTEXT} characters or more, and at least one step.")

    characters, ids = np.unique(list(text), return_inverse=True)
    tw.manual_seed(0)
    with tw.runtime.default_device(options.device):
        model, ids = GPT(len(characters)), tw.asarray(ids)
        train(model, ids, options.steps, options.precision)
    model.eval()
    window = ids[:CONTEXT]
    for _ in range(400):
        window = extend(model, window)
        print(characters[window.tolist()[-1]], end="", flush=True)
    print()


if __name__ == "__main__":
    main()
