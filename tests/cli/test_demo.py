import pytest
import trio

from retinue import ModelFailure, RefusalFailure, Text
from retinue.models import Model, ModelResponse
from retinue.testing import call, override


def test_the_scripted_demo_says_so_and_plays_all_three_scenes(retinue):
    result = retinue("demo")
    assert (result.exit_code, result.stderr) == (0, "")
    rest = result.stdout
    for expected in [
        "a scripted model",
        "We have 49 lamps in all.",
        "3 clerks worked. With the lead: 8 requests and 120 tokens.",
        "ToolFatalError: The bank has frozen the card",
        "error: tool clerk",
        "error.__cause__: tool pay_invoice",
        "lead.clear() aborts 3 turns.",
        "Turn 1 raised AgentAbortError after 3 requests",
        "Turn 3 raised AgentAbortError before it started.",
        "ready for more",
    ]:
        _, found, rest = rest.partition(expected)
        assert found, expected


def test_a_model_that_calls_no_tool_is_reported_as_it_behaved(retinue):
    result = retinue("demo", script=lambda _: "I would rather not.")
    assert result.exit_code == 0
    assert "nothing fanned out: 1 request and 15 tokens" in result.stdout
    assert "there was no fatal error" in result.stdout
    for untrue in ["scripted", "49", "ToolFatalError", "Turn 1 raised"]:
        assert untrue not in result.stdout


def test_a_model_that_only_talks_is_cleared_in_mid_sentence(retinue):
    class Talker(Model):
        async def respond(self, request, stream):
            stream.text("Well")
            await trio.sleep(1)
            return ModelResponse([Text("Well")])

    with override(Talker()):
        assert "lead.clear() aborts 3 turns." in retinue("demo", "--model", "chat:any").stdout


def test_a_fatal_error_in_any_scene_is_shown_and_the_demo_goes_on(retinue):
    def always_pay(request):
        is_lead = request.tools[0].name == "clerk"
        return call("clerk", task="Pay.") if is_lead else call("pay_invoice", number=1)

    result = retinue("demo", script=always_pay)
    assert result.exit_code == 0
    _, *scenes = result.stdout.split("\n\n")
    assert ["The caller gets ToolFatalError" in scene for scene in scenes] == [True] * 3


def test_a_model_that_never_answers_is_stopped_early(retinue):
    result = retinue("demo", script=lambda _: call("no_such_tool"))
    assert result.exit_code == 3
    assert "The turn stopped early: max-steps." in result.stdout


@pytest.mark.parametrize("failure", [ModelFailure("Out of credit."), RefusalFailure("Declined.")])
def test_a_failure_ends_the_demo_with_its_message(retinue, failure):
    result = retinue("demo", script=[failure])
    assert (result.exit_code, result.stderr) == (1, f"Error: {failure.message}\n")
    assert "2. " not in result.stdout
