"""What a model is told about its tools, and what a person is asked about a call of one."""

from typing import Any, Literal, TypeAlias

import msgspec


class ToolSpec(msgspec.Struct, frozen=True):
    """A tool as a model sees it. `parameters` is a JSON Schema whose root is an object."""

    name: str
    description: str
    parameters: dict[str, Any]


class ProviderTool(msgspec.Struct, frozen=True):
    """A tool that runs at the provider. `name` and `config` are in the provider's own words."""

    name: str
    config: dict[str, Any] = {}


WEB_SEARCH = ProviderTool("web_search")
"""What `web_search()` offers. Each protocol turns it into its own search, with its defaults."""


Approver: TypeAlias = Literal["operator", "user"]


class ApprovalRequest(msgspec.Struct, frozen=True):
    """The agent at `path` wants to call `tool` with exactly these `arguments`.

    An operator may decide any request. The person in the chat may decide one whose `approver` is
    `"user"`.
    """

    id: str
    path: tuple[str, ...]
    tool: str
    arguments: dict[str, Any]
    context: dict[str, Any]
    approver: Approver = "operator"


class Deny(msgspec.Struct, frozen=True):
    """A no, with a `reason` that the model is told."""

    reason: str = ""

    def __bool__(self) -> bool:
        return False


Decision: TypeAlias = bool | Deny
