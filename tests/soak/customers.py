"""What users do to hosted agents, whose every send, control and outcome passes the store."""

import trio

from retinue import RetinueError
from tests.guarantees import checks
from tests.soak.users import User, follow

KIND = "desk"


def host(supervisor, cast, crews):
    """An id starts with the number of the crew whose tools and peers the agent has."""

    def make(id):
        _, registry = crews[int(id.partition("_")[0])]
        return cast.agent(KIND, tracked=False, registry=registry)

    supervisor.host(KIND, make)


class Customer(User):
    """Has one conversation after another, and deletes each."""

    async def act(self):
        ledger, dice = self._ledger, self._dice
        number = dice.randrange(len(self._world.crews))
        crew, _ = self._world.crews[number]
        address = self._world.supervisor.address(KIND, f"{number}_{ledger.serial()}")
        name = f"{KIND}/{address.id}"
        for _ in range(3):
            if dice.random() < 0.25:
                await self._ask(crew, address, name)
            else:
                await self._send_to(crew, address, name)
        checks.history(ledger, name, await address.history())
        await address.delete()

    async def _dawdle(self):
        """A store answers from a thread, so steps of the scheduler would not reach far."""
        await trio.sleep(self._dice.uniform(0, self._dice.choice((0.01, 0.1))))

    async def _send_to(self, crew, address, name):
        ledger, dice = self._ledger, self._dice
        entries = [self.post(crew, address, name=name) for _ in range(dice.choice((1, 3)))]
        if trouble := dice.pick({None: 4, "cancel": 2, "clear": 2, "stop": 1, "delete": 1}):
            await self._dawdle()
            if trouble == "cancel":
                dice.choice(entries).handle.cancel()
            else:
                await getattr(address, trouble)()
        for entry in entries:
            await follow(ledger, entry)
            ledger.counts[f"hosted send: {entry.handle.state}"] += 1
            if type(entry.outcome) is RetinueError:
                crashed = "PlannedCrash" in entry.outcome.message
                ledger.expect(crashed, f"G1: {entry.prompt} of {name} gave {entry.outcome!r}")
