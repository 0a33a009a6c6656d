"""Named budgets over HTTP."""

from retinue import Budget
from retinue.serve import Caller
from tests.serve.kit import send, settled
from tests.serve.users import desk, site


def with_allowance(request):
    user = request.cookies.get("user")
    budget = Budget(requests=3, name=f"users/{user}", period="month")
    return user and Caller(user, kinds=["desk"], budget=budget)


async def test_a_callers_sends_share_a_budget_that_only_an_operator_reads(s):
    s.host("desk", desk)
    async with site(s, with_allowance) as (operator, ada, bob):
        for client, id in ((ada, 1), (ada, 2), (ada, 3), (bob, 1)):
            await settled(client, await send(client, "who", f"desk/{id}"))
        for client in (bob, operator):
            body = {"input": "who", "budget": {"name": "users/ada"}}
            assert (await client.post("/agents/desk/1/messages", json=body)).status_code == 400
        for client in (ada, bob):
            assert (await client.get("/budgets/users%2Fada")).status_code == 403
        spent = [(await operator.get(f"/budgets/users%2F{each}")).json() for each in ("ada", "bob")]
        unused = (await operator.get("/budgets/unused?period=day")).json()
        assert (unused["period"], unused["usage"]["requests"]) == ("day", 0)
        for path, word in (("x" * 4097, "4,096"), ("b?period=week", "period")):
            response = await operator.get(f"/budgets/{path}")
            assert response.status_code == 400 and word in response.text
    assert [
        (it["name"], it["period"], it["usage"]["requests"], it["tool_calls"]) for it in spent
    ] == [
        ("users/ada", "month", 3, 2),
        ("users/bob", "month", 2, 1),
    ]
