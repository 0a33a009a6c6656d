"""A stand-in for the program, which plays the script that `FAKE_SCRIPT` names.

A script has the recordings' form: frames to expect (`in`), frames to write (`out`) and an exit.
It may also hold `raw` text to write `times` over `to` a stream, a `sleep`, or `deaf` to SIGTERM.
`$PROMPT` in a frame stands for the id of the latest prompt. What it hears is kept in a file.
"""

import json
import os
import signal
import sys
import time


def expect(wanted, ids):
    got = json.loads(sys.stdin.readline())
    with open(os.environ["FAKE_SCRIPT"] + ".heard", "a") as heard:
        print(json.dumps(got), file=heard)
    assert got["type"] == wanted["type"], f"expected {wanted}, got {got}"
    ids[wanted.get("request_id")] = got.get("request_id")
    ids["$PROMPT"] = got.get("uuid", ids.get("$PROMPT"))


def write(frame, ids):
    if frame.get("type") == "control_response":
        frame["response"]["request_id"] = ids[frame["response"]["request_id"]]
    print(json.dumps(frame).replace("$PROMPT", ids.get("$PROMPT") or ""), flush=True)


def play(script):
    ids = {}
    for entry in script:
        if entry.get("dir") == "in":
            expect(entry["frame"], ids)
        elif entry.get("dir") == "out":
            write(entry["frame"], ids)
        elif "raw" in entry:
            stream = getattr(sys, entry.get("to", "stdout")).buffer
            stream.write(entry["raw"].encode("latin-1") * entry.get("times", 1))
            stream.flush()
        elif "deaf" in entry:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        elif "sleep" in entry:
            time.sleep(entry["sleep"])
        else:
            if not entry.get("at_once"):
                sys.stdin.read()
            sys.stderr.write(entry.get("stderr", ""))
            sys.exit(entry["exit_code"])


if __name__ == "__main__":
    with open(os.environ["FAKE_SCRIPT"]) as file:
        scripts = json.load(file)
    with open(os.environ["FAKE_SCRIPT"] + ".started", "a+") as started:
        print(*sys.argv[1:], file=started)
        started.seek(0)
        number = len(started.readlines())
    play(scripts[number - 1])
