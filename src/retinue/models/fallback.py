"""Several models as one."""

from retinue.checks import invalid
from retinue.messages.failures import ModelFailure
from retinue.messages.usage import Usage
from retinue.models.model import Model, ModelRequest, Reply
from retinue.models.names import NamedModels
from retinue.models.stream import ModelStream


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

    async def respond(self, request: ModelRequest, stream: ModelStream) -> Reply:
        reply = await self._first.respond(request, stream)
        for model in self._rest:
            if not (isinstance(reply, ModelFailure) and stream._switch(model, reply)):
                break
            reply = await model.respond(request, stream)
        return reply
