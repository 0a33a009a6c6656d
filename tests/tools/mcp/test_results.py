"""The model is told what a result's blocks and its structured content say, each thing once."""

import json

from retinue import File
from tests.tools.mcp.kit import caller, use

JPEG = File(b"\xff\xd8\xff", "image/jpeg")
PICTURE = {"type": "image", "data": "/9j/", "mimeType": "image/jpeg"}
SOUND = {"type": "audio", "data": "UklGRg==", "mimeType": "audio/wav"}
ATTACHED = "[Attached: image/jpeg]"
LEFT_OUT = "[A file was left out, because its type is audio/wav.]"

CASES = [
    (["Deleted 3 rows."], {}, "Deleted 3 rows."),
    ([], {}, "{}"),
    ([], {"n": 1}, '{"n":1}'),
    (["The data is stale."], {"n": 1}, 'The data is stale.\n{"n":1}'),
    (['{\n "b": 2,\n "a": 1\n}'], {"a": 1, "b": 2}, '{"a":1,"b":2}'),
    (["Stale.", '{"n": 1}'], {"n": 1}, 'Stale.\n{"n":1}'),
    (['Found {"n": 1}, in part.'], {"n": 1}, 'Found {"n":1}, in part.'),
    (['{"n": 2}'], {"n": 1}, '{"n": 2}\n{"n":1}'),
    (["a\nb"], {"result": "a\nb"}, "a\nb"),
    (["5"], {"result": 5}, '{"result":5}'),
    (["a", '{"n": 1}'], {"result": ["a", {"n": 1}]}, '{"result":["a",{"n":1}]}'),
    (["Hello."], {"body": "Hello.", "id": 7}, '{"body":"Hello.","id":7}'),
    ([PICTURE], {"width": 1}, f'{ATTACHED}\n{{"width":1}}'),
    ([PICTURE], {"width": 1, "png": "/9j/"}, f'{ATTACHED}\n{{"width":1,"png":"{ATTACHED}"}}'),
    ([PICTURE], {"content": [PICTURE]}, ATTACHED),
    ([SOUND], {"content": [SOUND]}, LEFT_OUT),
    (
        [SOUND],
        {"seconds": 1, "wav": SOUND["data"]},
        f'{LEFT_OUT}\n{{"seconds":1,"wav":"{LEFT_OUT}"}}',
    ),
    (
        [json.dumps({"shot": PICTURE})],
        {"shot": PICTURE},
        f'{{"shot":{{"type":"image","data":"{ATTACHED}","mimeType":"image/jpeg"}}}}',
    ),
]


async def test_text_and_structured_content_are_each_told_once(s, stub):
    agent = s.spawn(caller(stub()))
    for blocks, data, wanted in CASES:
        content = [{"type": "text", "text": b} if isinstance(b, str) else b for b in blocks]
        for is_error in (False, True):
            result = {"content": content, "structuredContent": data, "isError": is_error}
            got = await use(agent, "reply", result=result)
            files = (JPEG,) if ATTACHED in wanted else ()
            assert (got.content, got.files, got.is_error) == (wanted, files, is_error)
