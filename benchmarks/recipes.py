"""Fine-tune pretrained networks under each recipe for decay, beside the same run without one.

It needs `transformers`, which downloads microsoft/resnet-50 and distilbert/distilgpt2. The text is
the language reference that comes with Python.
"""

import argparse
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from examples import datasets
from regdeep_native import optim

STEPS, PERIOD = 60, 2  # 30 decays
Batch = dict[str, Tensor]
Recipe = Callable[[Any, float], Optimizer]


def plain(model: nn.Module, lr: float) -> Optimizer:
    return optim.AdamW(model.parameters(), lr, weight_decay=0)


def anchored(beta: float) -> Recipe:
    def recipe(model: Any, lr: float) -> Optimizer:
        return optim.AnchoredDecay(plain(model, lr), beta, PERIOD, model.base_model.parameters())

    return recipe


def toward_zero(*layers: str) -> Recipe:
    def recipe(model: nn.Module, lr: float) -> Optimizer:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "A decay step")
            groups = optim.pwd_groups(model, dict.fromkeys(layers, 0.5), PERIOD)
        return optim.AdamW(groups, lr, weight_decay=0)

    return recipe


def fine_tune(model: nn.Module, optimizer: Optimizer, batches: list[Batch]) -> None:
    model.train()
    for batch in batches:
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()


@torch.no_grad()
def score(model: nn.Module, batches: list[Batch]) -> str:
    """The loss and the accuracy on held-out batches of one size."""
    model.eval()
    losses, hits = [], []
    for batch in batches:
        output, labels = model(**batch), batch["labels"]
        guesses = output.logits.argmax(-1)
        if labels.dim() == 2:  # each token predicts the next
            guesses, labels = guesses[:, :-1], labels[:, 1:]
        losses.append(output.loss)
        hits.append((guesses == labels).float().mean())
    return f"{torch.stack(losses).mean():.3f} | {torch.stack(hits).mean():.1%}"


def compare(
    load: Callable[[], nn.Module],
    lr: float,
    train: list[Batch],
    held: list[Batch],
    old: Recipe,
) -> Iterator[str]:
    recipes: dict[str, Recipe] = {
        "none": plain,
        "toward the first weights, beta 0.99": anchored(0.99),
        "toward the first weights, beta 0.9": anchored(0.9),
        "toward zero, beta 0.5": old,
    }
    for name, recipe in recipes.items():
        torch.manual_seed(0)
        model = load()
        fine_tune(model, recipe(model, lr), train)
        yield f"{name} | {score(model, held)}"


def resnet(data: Path) -> Iterator[str]:
    def batches(split: datasets.Split, count: int, size: int) -> list[Batch]:
        images, labels = split.shuffled().take(slice(count * size))
        pixels = (F.interpolate(images / 255, 64, mode="bilinear") - 0.45) / 0.225
        pairs = zip(pixels.expand(-1, 3, -1, -1).split(size), labels.split(size), strict=True)
        return [{"pixel_values": x, "labels": y} for x, y in pairs]

    def load() -> Any:
        return transformers.AutoModelForImageClassification.from_pretrained(
            "microsoft/resnet-50", num_labels=10, ignore_mismatched_sizes=True
        )

    train, test = datasets.load(data)
    old = toward_zero("*.convolution", "classifier")
    return compare(load, 5e-4, batches(train, STEPS, 16), batches(test, 10, 50), old)


def gpt2() -> Iterator[str]:
    name, text = "distilbert/distilgpt2", " ".join(" ".join(topics.values()).split())
    ids = transformers.AutoTokenizer.from_pretrained(name)(text[:60_000])["input_ids"]
    rows = torch.tensor(ids[: len(ids) // 64 * 64]).view(-1, 1, 64)
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    batches = [{"input_ids": row, "labels": row} for row in rows[order]]

    def load() -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(name)

    old = toward_zero("*.wte", "*.wpe", "*.c_proj", "lm_head")
    return compare(load, 5e-5, batches[:STEPS], batches[STEPS : STEPS + 20], old)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recipes", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder with CIFAR-10")
    data = parser.parse_args().data
    print("| Network | Decay | Held-out loss | Accuracy |\n|---|---|--:|--:|")
    for network, rows in (("ResNet-50", resnet(data)), ("DistilGPT-2", gpt2())):
        for row in rows:
            print(f"| {network} | {row} |", flush=True)


if __name__ == "__main__":
    main()
