"""Strings such as `"ollama:qwen3"`, and the models that they name."""

from collections.abc import Callable
from typing import Any

from retinue import models
from retinue.checks import invalid
from retinue.messages.failures import ModelFailure
from retinue.messages.usage import Usage
from retinue.models.model import Model, ModelOutcome, ModelRequest, ModelStream


def _ollama(model: str, **options: Any) -> Model:
    from retinue.models.chat.model import Ollama

    return Ollama(model, **options)


def _openrouter(model: str, **options: Any) -> Model:
    from retinue.models.chat.model import OpenRouter

    return OpenRouter(model, **options)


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


class Fallback(Model):
    """Tries each model in turn, and moves on after a `ModelFailure`. A refusal is final.

    Each step starts again from the first. If all fail, the last failure is the turn's.
    """

    def __init__(self, *models: Model | str) -> None:
        if not models or not all(isinstance(model, Model | str) for model in models):
            raise invalid("Fallback takes one or more models, such as Fallback(first, second).")
        named = NamedModels()
        self._first, *self._rest = (named[m] if isinstance(m, str) else m for m in models)
        self.name, self._provider = self._first.name, self._first._provider
        self.native_search = all(model.native_search for model in (self._first, *self._rest))

    def _cost(self, usage: Usage) -> float | None:
        return self._first._cost(usage)

    async def respond(self, request: ModelRequest, stream: ModelStream) -> ModelOutcome:
        reply = await self._first.respond(request, stream)
        for model in self._rest:
            if not (isinstance(reply, ModelFailure) and stream._switch(model, reply)):
                break
            reply = await model.respond(request, stream)
        return reply
