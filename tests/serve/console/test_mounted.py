"""The console inside another app, for staff whom that app has signed in."""

from starlette.applications import Starlette
from starlette.routing import Mount

from retinue.serve import create_app
from tests.serve.console.test_page import expect, turn, write
from tests.serve.users import by_cookie


def test_an_operators_cookie_opens_it_under_a_prefix_until_they_sign_out(site, blank):
    agents = create_app(site.s, authorize=by_cookie)
    site.make_app = lambda: Starlette(routes=[Mount("/équipe", agents)])
    site.port = 0
    site.listen()
    blank.context.add_cookies([{"name": "user", "value": "staff", "url": site.url}])
    blank.goto(f"{site.url}équipe#desk/ana")
    write(blank, "Hello")
    expect(turn(blank).locator(".text")).to_have_text(["Hello", "Echo: Hello"])
    blank.context.clear_cookies()
    expect(blank.get_by_text("You were signed out.")).to_be_visible()
    expect(turn(blank)).to_have_count(0)
