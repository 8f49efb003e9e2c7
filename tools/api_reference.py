"""Write docs/api.md from the docstrings of the public functions and classes."""

import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn

import regdeep_native

PAGE = Path(__file__).resolve().parents[1] / "docs" / "api.md"
PACKAGES = (
    "ops",
    "optim",
    "multiscale",
    "crf",
    "stagewise",
    "rbm",
    "dictionary",
    "estimators",
    "plot",
)
_SECTION = re.compile(
    r"^(Args|Attributes|Returns|Raises|Example):\n((?:(?: {4}.*)?(?:\n|$))+)", re.M
)


def _section(match: re.Match[str]) -> str:
    title, body = match[1], textwrap.dedent(match[2]).strip()
    if title == "Example":
        return f"```pycon\n{body}\n```\n\n"
    if title == "Returns":
        return f"**Returns** {body}\n\n"
    items = re.sub(r"^(\S[^:]*):", r"- `\1`:", body, flags=re.M).replace("\n    ", "\n  ")
    return f"**{title}**\n\n{items}\n\n"


def _markdown(value: Any) -> str:
    text = _SECTION.sub(_section, inspect.cleandoc(value.__doc__))
    return text.strip()


def _signature(function: Any) -> str:
    """Without annotations, which each Python release prints in its own way."""
    if isinstance(function, property):
        return ""
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature(bare))


def constructor(value: Any) -> Any:
    """What takes the arguments of a public function or class."""
    if not inspect.isclass(value):
        return value
    if value.__init__ is nn.Module.__init__:  # it takes none
        return lambda: None
    return value if issubclass(value, tuple) else value.__init__


def methods(kind: Any, seen: set[Any]) -> Iterator[tuple[str, Any]]:
    """Our own documented methods, each under the first class that has it."""
    for name in sorted(n for n in dir(kind) if inspect.isclass(kind) and not n.startswith("_")):
        member = inspect.getattr_static(kind, name)
        # torch wraps an optimizer's step anew in each class.
        function = inspect.unwrap(getattr(member, "fget", member))
        ours = inspect.isfunction(function) and function.__module__.startswith("regdeep_native")
        if ours and function.__doc__ and function not in seen:
            seen.add(function)
            yield name, member


def render() -> str:
    parts = [
        "# API reference",
        "`python -m tools.api_reference` writes this page from the docstrings. A method that "
        "several classes share stands under the first of them. `regdeep_native.reference` has a "
        "plain-PyTorch twin of every op, and of `SGD` and `AdamW`. Defaults are in the signatures.",
        " · ".join(f"[{name}](#{name})" for name in PACKAGES),
    ]
    for name in ("save", "load", "show_config", "synchronize"):
        function = getattr(regdeep_native, name)
        call = f"```text\n{name}{_signature(function)}\n```"
        parts += [f"### regdeep_native.{name}", call, _markdown(function)]
    seen: set[Any] = set()
    for name in PACKAGES:
        package = importlib.import_module(f"regdeep_native.{name}")
        parts += [f"## {name}", _markdown(package)]
        # The class that the others' docstrings refer to comes first.
        for item in sorted(package.__all__, key=lambda item: item not in ("SGD", "RBM", "MOD")):
            value = getattr(package, item)
            call = item + _signature(constructor(value))
            call = textwrap.fill(call, 96, subsequent_indent="    ")
            parts += [f"### {name}.{item}", f"```text\n{call}\n```", _markdown(value)]
            for method, function in methods(value, seen):
                parts += [f"#### `{item}.{method}{_signature(function)}`", _markdown(function)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
