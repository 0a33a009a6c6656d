"""Strings such as `"ollama:qwen3"`, and the models that they name."""

import os
from collections.abc import Callable
from typing import Any

from retinue import models
from retinue.checks import invalid
from retinue.models.model import Model


def _ollama(model: str, **options: Any) -> Model:
    """As for Ollama itself, `OLLAMA_HOST` may lack the scheme, and then the host or the port."""
    from retinue.models.openai.model import OLLAMA_PORT

    address = os.environ.get("OLLAMA_HOST", "").strip().rstrip("/").removesuffix("/v1")
    if "://" not in address:
        host, slash, path = address.partition("/")
        if ":" not in host.rpartition("]")[2]:
            host += f":{OLLAMA_PORT}"
        address = f"http://{'127.0.0.1' if host.startswith(':') else ''}{host}{slash}{path}"
    key = os.environ.get("OLLAMA_API_KEY", "")
    options = {"base_url": f"{address}/v1", "api_key": key} | options
    return models.ChatCompletions(model, **options)


def _openrouter(model: str, **options: Any) -> Model:
    from retinue.models.openai.model import OPENROUTER

    options.setdefault("base_url", OPENROUTER.base_url)
    return models.ChatCompletions(model, **options)


def _provider(name: str) -> Callable[..., Model]:
    return lambda model, **options: getattr(models, name)(model, **options)


_BUILDERS: dict[str, Callable[..., Model]] = {
    "anthropic": _provider("Anthropic"),
    "chat": _provider("ChatCompletions"),
    "gemini": _provider("Gemini"),
    "ollama": _ollama,
    "openai": _provider("OpenAI"),
    "openrouter": _openrouter,
}


def check_name(name: str) -> None:
    """Raise unless `name` is a known prefix, a colon and a model. Needs no key."""
    prefix, _, model = name.partition(":")
    if prefix not in _BUILDERS:
        from difflib import get_close_matches

        known = ", ".join(f"'{known}:'" for known in _BUILDERS)
        nearest = get_close_matches(prefix.lower(), _BUILDERS, n=1)
        hint = f" Did you mean '{nearest[0]}:{model}'?" if nearest else ""
        raise invalid(f"Unknown model {name!r}: a name starts with one of {known}.{hint}")
    if not model.strip():
        raise invalid(f"{name!r} names no model. Write it as '{prefix}:<model>'.")


def model_named(name: str, **options: Any) -> Model:
    check_name(name)
    prefix, _, model = name.partition(":")
    return _BUILDERS[prefix](model, **options)


class NamedModels(dict[str, Model]):
    """Builds each model on first use and keeps it, so that agents with one name share pauses."""

    def __missing__(self, name: str) -> Model:
        self[name] = model_named(name)
        return self[name]
