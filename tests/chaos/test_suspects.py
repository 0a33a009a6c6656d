"""A turn that must run alone, and whose worker dies of something else first."""

import trio

from retinue import Supervisor
from retinue.durable.formats import Resumes, encode
from retinue.stores.ops import Claim, Write
from tests.chaos.fleet import fleet_of
from tests.chaos.log import until
from tests.stores.processes import running
from tests.support.needs import posix_only

pytestmark = posix_only("forks and signals")


async def test_a_death_while_a_suspect_waits_for_room_is_not_counted(tmp_path, log):
    url = f"sqlite:///{tmp_path}/agents.db?lease=1"
    with trio.fail_after(180):
        async with Supervisor(store=url) as s, running(url) as leaver:
            suspect = s.address("minefield", "suspect").send("stand_by")
            await suspect.accepted()
            (claimed,) = await leaver.do(Claim("minefield", 1))
            await leaver.do(Write(claimed.lease, note=encode([Resumes(3)]), release=True))
            await s.address("minefield", "busy").send("stand_by").accepted()
            async with fleet_of(url, log, "minefield") as fleet:
                await until(lambda: log.in_flight(fleet.workers[0].pid) == {"busy"})
                for _ in range(3):
                    log.note("died")  # from now on `stand_by` returns
                fleet.workers[0].kill()
                assert (await suspect.result()).unwrap() == "safe"
