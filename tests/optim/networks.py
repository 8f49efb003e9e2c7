"""Tiny random networks from `transformers`, with no parameter or statistic at a special value."""

import pytest
import torch

VISION = ["resnet", "convnext", "vit", "dinov2"]
_BLOCKS = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
_PATCHES = {**_BLOCKS, "image_size": 32, "patch_size": 8}
_KINDS = {
    "resnet": ("ResNet", {"embedding_size": 4, "hidden_sizes": [8, 16], "depths": [2, 1]}),
    "convnext": ("ConvNext", {"num_stages": 2, "hidden_sizes": [4, 8], "depths": [1, 2]}),
    "vit": ("ViT", {**_PATCHES, "intermediate_size": 16}),
    "dinov2": ("Dinov2", _PATCHES),
    "gpt2": (
        "GPT2",
        {**_BLOCKS, "vocab_size": 11, "n_positions": 8, "bos_token_id": 0, "eos_token_id": 0},
    ),
}


def tiny(name, head=None, **options):
    transformers = pytest.importorskip("transformers")
    title, sizes = _KINDS[name]
    config = getattr(transformers, f"{title}Config")(num_labels=5, **sizes, **options)
    head = head or ("LMHeadModel" if name == "gpt2" else "ForImageClassification")
    model = getattr(transformers, title + head)(config)
    for key, value in model.state_dict().items():
        if value.is_floating_point():
            value.uniform_(*((0.5, 1.5) if key.endswith("running_var") else (-0.7, 0.7)))
    return model.eval()


def batch(name, count=6):
    return torch.randint(11, (count, 6)) if name == "gpt2" else torch.rand(count, 3, 32, 32)


def samples(name, count=4):
    """A dataset for `Trainer`."""
    if name == "gpt2":
        return [{"input_ids": row, "labels": row} for row in batch(name, count)]
    return [{"pixel_values": x, "label": i % 5} for i, x in enumerate(batch(name, count))]


def trainer(model, folder, data, *, steps=2, arguments=(), **options):
    transformers = pytest.importorskip("transformers")
    settings = {"max_steps": steps, "per_device_train_batch_size": 2, "save_strategy": "no"}
    settings |= {"use_cpu": True, "disable_tqdm": True, "report_to": "none", **dict(arguments)}
    args = transformers.TrainingArguments(folder, **settings)
    return transformers.Trainer(model, args, train_dataset=data, **options)
