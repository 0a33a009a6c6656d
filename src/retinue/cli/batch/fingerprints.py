"""What a result depends on, and so whether a later run may reuse it."""

import json
from collections.abc import Callable
from hashlib import sha256

from retinue.cli.target import Target


def fingerprinter(target: Target) -> Callable[[str], str]:
    """A digest of a row's prompt and of the team's instructions.

    Models, limits and budgets are left out, because people change those to finish the rows that
    failed. Results files keep these digests, so the recipe must never change.
    """
    instructions = [
        [role.name, role.member.description, role.member.system, role.member.output]
        + [sorted(role.links(key)) for key in ("tools", "mcp", "subagents", "peers", "handoffs")]
        for role in target.roles
    ] or [[target.team.main]]  # of a function, only the name can be seen
    team = sha256(json.dumps(instructions, sort_keys=True).encode()).digest()
    return lambda prompt: sha256(team + prompt.encode()).hexdigest()[:32]
