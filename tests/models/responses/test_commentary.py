from tests.models.responses.asking import ask, whole
from tests.models.responses.protocol import message


async def test_commentary_before_the_json_is_no_parse_error():
    said = (
        message("Let me see.", phase="commentary"),
        message('{"value": 1}', id="msg_2", phase="final_answer"),
    )
    result, bodies, _ = await ask(whole(*said), output=int)
    assert (result.unwrap(), len(bodies)) == (1, 1)
