"""`retinue run` on a team file, as a user would type it."""

import json
import os
import subprocess
import sys

TEAM = """
version: 1
agents:
  guide:
    model: {name: "chat:smol", base_url: "${SERVER}/v1", api_key: ""}
    system: Answer in one short sentence.
    options: {temperature: 0, max_output_tokens: 200}
"""
OUTPUT = """
    output:
      type: object
      properties: {name: {type: string}, country: {type: string}}
      required: [name, country]
      additionalProperties: false
"""


def run(folder, url, *arguments, input=None):
    result = subprocess.run(
        [sys.executable, "-m", "retinue", "run", "team.yaml", *arguments],
        cwd=folder,
        env=os.environ | {"SERVER": url},
        input=input,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result


def test_a_team_file_answers_and_remembers(llama_url, tmp_path):
    (tmp_path / "team.yaml").write_text(TEAM)
    kept = ("--store", "sqlite:///chats.db", "--id", "trip")
    first = run(tmp_path, llama_url, "What is the capital of France?", *kept)
    assert "Paris" in first.stdout
    assert "Spent 1 request" in first.stderr
    second = run(tmp_path, llama_url, "Which city did you just name?", "--json", *kept)
    assert "Paris" in json.loads(second.stdout)["response"]


def test_a_team_file_gives_data_that_fits_its_schema(llama_url, tmp_path):
    (tmp_path / "team.yaml").write_text(TEAM + OUTPUT)
    prompt = "Paris is a city in France. Give its name and country as JSON."
    city = json.loads(run(tmp_path, llama_url, "-", input=prompt).stdout)
    assert (city["name"].title(), city["country"].title()) == ("Paris", "France")
