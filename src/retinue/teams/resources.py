"""`${VARIABLE}` in settings, so that a team file need hold no secret."""

import importlib
import inspect
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from msgspec import Struct, structs

from retinue.agents.summaries import PromptCompactor
from retinue.errors import text_of
from retinue.messages.secrets import Secret, looks_random, secrets_in
from retinue.messages.specs import ProviderTool
from retinue.models.model import Model
from retinue.models.names import check_name, model_named
from retinue.teams.builtin_tools import BUILT_IN, Workspace
from retinue.teams.definition import Compaction, ModelSettings, ServerSettings, ToolSettings
from retinue.teams.reading import Place
from retinue.tools.mcp.client import MCP
from retinue.tools.registry import ProviderSideTool, ToolLike, ToolRegistry, ToolSource
from retinue.tools.tool import Tool

_USE = re.compile(r"\$\$\{|\$\{(?:(?P<name>\w+)(?::-(?P<default>[^{}]*))?\})?", re.ASCII)


class Variables:
    """While this lives, the secrets that it has filled in are blanked wherever they turn up."""

    def __init__(self) -> None:
        self._secrets: dict[str, Secret] = {}  # by value
        self._suspects: list[Secret] = []

    @contextmanager
    def loading(self) -> Iterator[None]:
        """A mistake shows no variable's value. Later, one such as a folder must be legible."""
        try:
            yield
        finally:
            self._suspects.clear()

    def fill(self, value: Any, place: Place) -> Any:
        if isinstance(value, str):
            return _USE.sub(lambda use: self._value_of(use, place), value)
        if isinstance(value, dict):
            return {key: self.fill(item, place / key) for key, item in value.items()}
        if isinstance(value, list):
            return [self.fill(item, place / index) for index, item in enumerate(value)]
        return value

    def _value_of(self, use: re.Match[str], place: Place) -> str:
        if use[0] == "$${":
            return "${"
        if (name := use["name"]) is None:
            raise place.error("Write ${NAME} or ${NAME:-default}, or $${ for those characters.")
        if value := os.environ.get(name):
            self._suspects.append(Secret(value))
            secrets = [*secrets_in(name, value), *secrets_in(str(place.keys[-1]), value)]
            # A gateway may call its key anything, and this one was kept out of the file.
            if "headers" in place.keys and looks_random(value.strip()):
                secrets.append(value.strip())
            self._secrets |= {secret: Secret(secret) for secret in secrets}
            return value
        if use["default"] is None:
            raise place.error(f"The environment variable {name} is not set, or is empty. Set it.")
        return use["default"]


# FOLD: The models, tools and servers that a definition names. All its conversations share them.


class Supplies:
    """Equal settings give one object, and so one rate limit or one server process."""

    def __init__(
        self, tools: Iterable[ToolLike], model: Model | str | None, workspace: Workspace, home: Path
    ) -> None:
        self.variables = Variables()
        self.workspace = workspace
        self._tools: dict[str, ToolLike] = {name: getattr(workspace, name) for name in BUILT_IN}
        self._tools |= {tool.name: tool for tool in ToolRegistry(tools)}
        self._every_model = model
        self._home = home
        self._models: dict[str, Model] = {}
        self._servers: dict[str, MCP] = {}

    def model(self, settings: str | ModelSettings | None, place: Place) -> Model | str:
        if self._every_model is not None:
            return self._every_model
        if settings is None:
            raise place.error("The agent has no model. Add one, as in `model: ollama:qwen3`.")
        with place.blamed():
            if isinstance(settings, str):
                check_name(name := str(self.variables.fill(settings, place)))
                return name
            if (key := repr(settings)) not in self._models:
                self._models[key] = model_named(**self.variables.fill(_given(settings), place))
            return self._models[key]

    def compactor(self, settings: Compaction, own: Model | str, place: Place) -> PromptCompactor:
        model = own if settings.model is None else self.model(settings.model, place / "model")
        with place.blamed():
            return PromptCompactor(model, **_given(structs.replace(settings, model=None)))

    def server(self, name: str, settings: ServerSettings, place: Place) -> MCP:
        if (key := repr((name, settings))) not in self._servers:
            given = self.variables.fill(_given(settings), place)
            if isinstance(given["approval"], list):
                given["approval"] = dict.fromkeys(given["approval"], True)
            with place.blamed():
                self._servers[key] = MCP(name=name, **given)
        return self._servers[key]

    def tool(self, settings: str | ToolSettings, place: Place) -> Tool | ToolSource:
        if isinstance(settings, str):
            return self._named(settings, place)
        tool = self._named(settings.name, place / "name")
        if settings.approval is None and settings.approver is None:
            return tool
        if isinstance(tool, ToolSource | ProviderSideTool):
            raise place.error(
                f"{settings.name!r} is a server's or a provider's, so its approvals cannot be set "
                "here. Give its name alone."
            )
        with place.blamed():
            return tool._with_approval(settings.approval, settings.approver)

    def _named(self, name: str, place: Place) -> Tool | ToolSource:
        if name not in self._tools:
            if ":" not in name:
                raise place.unknown("tool", name, [*self._tools, "module:function"])
            self._tools[name] = self._imported(name, place)
        with place.blamed():
            (tool,) = ToolRegistry([self._tools[name]])
        return tool

    def _imported(self, name: str, place: Place) -> Any:
        module, _, attributes = name.partition(":")
        try:
            with importing_from(self._home, Path.cwd()):
                found = importlib.import_module(module)
        except Exception as error:
            cause = f"{type(error).__name__}: {text_of(error)}"
            raise place.error(f"The module {module!r} cannot be imported. {cause}") from error
        for attribute in attributes.split("."):
            if not hasattr(found, attribute):
                known = [each for each, _ in inspect.getmembers(found, callable) if each[0] != "_"]
                raise place.unknown("function", attribute, known)
            found = getattr(found, attribute)
        if not (callable(found) or isinstance(found, Tool | ToolSource | ProviderTool)):
            kind = type(found).__name__  # and never its value, which may be a secret
            raise place.error(f"A tool is a function, but {name!r} is of type {kind}.")
        return found


@contextmanager
def importing_from(*folders: Path) -> Iterator[None]:
    """Within the block, imports also find the modules in `folders`.

    They come last in `sys.path`, so that a file there cannot stand in for a library.
    """
    added = [str(folder) for folder in folders]
    sys.path += added
    importlib.invalidate_caches()
    try:
        yield
    finally:
        # An equal entry that the program or an imported module has added is not ours to remove.
        sys.path[:] = [entry for entry in sys.path if not any(entry is ours for ours in added)]


def _given(settings: Struct) -> dict[str, Any]:
    """Without what the file leaves out, so that each default lives in one place."""
    return {key: value for key, value in structs.asdict(settings).items() if value is not None}
