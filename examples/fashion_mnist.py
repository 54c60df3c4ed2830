"""Train a convolutional classifier on Fashion-MNIST, to more than 91% on its test images.

The data comes from Debian: `apt-get install dataset-fashion-mnist`.
"""

import argparse
import gzip
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import tilework as tw

DATA = Path("/usr/share/datasets/fashion-mnist")
BATCH, LEARNING_RATE, WEIGHT_DECAY = 128, 5e-3, 0.1


def read(folder: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    """Images [count, 1, 28, 28] between 0 and 1, and their classes."""

    def numbers(name: str, header: int) -> np.ndarray:
        path = folder / f"{split}-{name}-ubyte.gz"
        if not path.is_file():
            sys.exit(
                f"{path} is missing. Run `apt-get install dataset-fashion-mnist`, "
                "or give --data a folder with Fashion-MNIST's four files."
            )
        return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)

    images = numbers("images-idx3", 16).reshape(-1, 1, 28, 28)
    return images / np.float32(255), numbers("labels-idx1", 8).astype(np.int64)


def classifier(nn=tw.nn):
    """`nn` may be PyTorch's too."""

    def block(inputs: int, outputs: int):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2))

    head = nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)
    return nn.Sequential(block(1, 16), block(16, 32), *head)


def trainer(model: tw.nn.Module, rate: tw.optim.Schedule | float, precision: str) -> Callable:
    """A function that takes one step on a batch, as one Program, and gives its loss."""
    optimizer = tw.optim.AdamW(model, lr=rate, weight_decay=WEIGHT_DECAY)

    def loss_of(model, images, classes):
        return tw.nn.cross_entropy(model(images), classes)

    @tw.jit(precision=precision)
    def step(images, classes):
        loss, gradients = tw.value_and_grad(loss_of)(model, images, classes)
        optimizer.step(gradients)
        return loss

    return lambda *arrays: float(step(*map(tw.asarray, arrays)))


def accuracy(model: tw.nn.Module, images: np.ndarray, classes: np.ndarray) -> float:
    model.eval()
    guess = tw.jit(lambda images: tw.argmax(model(images), axis=1))
    guesses = [guess(tw.asarray(batch)).numpy() for batch in np.split(images, 100)]
    return float(np.mean(np.concatenate(guesses) == classes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--images", type=int, default=60_000, help="how many to train on")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="bf16")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.epochs < 1 or options.images < BATCH:
        parser.error(f"train for at least one epoch, on at least {BATCH} images")

    images, classes = (x[: options.images] for x in read(options.data, "train"))
    test = read(options.data, "t10k")
    batches = len(images) // BATCH
    steps = options.epochs * batches
    schedule = tw.optim.warmup(tw.optim.linear(LEARNING_RATE, steps - steps // 5), steps // 5)

    tw.random.manual_seed(options.seed)
    model, random = classifier(), np.random.default_rng(options.seed)
    step = trainer(model, schedule, options.precision)
    for epoch in range(1, options.epochs + 1):
        start = time.perf_counter()
        order = random.permutation(len(images))[: batches * BATCH].reshape(batches, BATCH)
        loss = np.mean([step(images[chosen], classes[chosen]) for chosen in order])
        print(f"Epoch {epoch}: loss {loss:.3f}, {time.perf_counter() - start:.1f} s")
    print(f"Test accuracy: {accuracy(model, *test):.2%}")


if __name__ == "__main__":
    main()
