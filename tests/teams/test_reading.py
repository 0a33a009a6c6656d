"""Files in each format, as people save them, and past their limits."""

import json

import pytest

from retinue import Supervisor, Team
from retinue.testing import ScriptedModel, call
from tests.teams.kit import MODEL, ask, mistake, team_of

SYSTEM = "Réponds très vite à Zoë.\nIt costs £5 or €6."
FILES = {
    "team.yaml": "version: 1\nagents:\n  b:\n    system: |-\n      {}\n  a: {{}}\n".format(
        SYSTEM.replace("\n", "\n      ")
    ),
    "team.toml": f'version = 1\n[agents.b]\nsystem = """{SYSTEM}"""\n[agents.a]\n',
    "TEAM.JSON": json.dumps(team_of(b={"system": SYSTEM}, a={}), indent=1, ensure_ascii=False),
}
HEAD = f"version: 1\nagents:\n  lead:\n    model: {MODEL}\n"


@pytest.fixture
def saved(tmp_path):
    def saved(text, name="team.yaml", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return saved


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("cp1252", "\r")],
)
async def test_each_format_reads_alike_however_it_is_saved(saved, name, encoding, newline):
    model = ScriptedModel(["Oui."])
    team = Team.load(saved(FILES[name].replace("\n", newline), name, encoding), model=model)
    await ask(team)
    assert (team.main, team.names, model.requests[0].system) == ("b", ("b", "a"), SYSTEM)


async def test_yaml_keeps_labels_as_text(saved):
    labels = ["no", "on", "007", "2030-01-01", "1:30"]
    text = HEAD + f"    output: {{type: array, items: {{enum: [{', '.join(labels)}]}}}}"
    team = Team.load(saved(text), model=ScriptedModel([json.dumps(labels)]))
    assert (await ask(team)).response == labels


async def test_yaml_merges_the_first_of_each_key_and_may_use_an_anchors_name_again(saved):
    text = """
    version: 1
    agents:
      a: &x {system: Replaced.}
      b: &x {system: Merged.}
      c: &y {system: Later., options: {temperature: 0.5}}
      d: {<<: [*x, *y]}
      e: {system: Own., <<: *y}
    """
    model = ScriptedModel(["Done."] * 2)
    async with Supervisor() as s:
        Team.load(saved(text), model=model).host(s)
        for name in "de":
            await s.address(name, "1").ask("Go.")
    seen = [(each.system, each.options.temperature) for each in model.requests]
    assert seen == [("Merged.", 0.5), ("Own.", 0.5)]


@pytest.mark.parametrize("two", ["2", '"2"', "2.0", "2e0"])
async def test_a_number_may_be_spelled_in_any_plain_way(saved, two):
    text = HEAD.replace("1", '"1"') + f"    limits: {{max_steps: {two}, timeout: '60.5'}}"
    team = Team.load(saved(text), model=ScriptedModel(lambda request: call("nothing")))
    assert (await ask(team)).usage.requests == 2


async def test_an_escape_for_half_a_character_is_replaced(saved):
    model = ScriptedModel(["Done."])
    text = HEAD + '    tools: [read_file]\n    options: {tool_choice: "\\ud83d"}'
    await ask(Team.load(saved(text), model=model))
    assert model.requests[0].options.tool_choice == "\ufffd"


def test_a_yaml_tag_is_not_obeyed(saved, tmp_path):
    text = HEAD + f"    system: !!python/object/apply:os.mkdir [{tmp_path / 'made'}]"
    assert "line 5, at agents.lead.system: A team file has no YAML tags" in str(
        mistake(saved(text))
    )
    assert not (tmp_path / "made").exists()


ALIASES = "a0: &a0 [x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 30)
)
CHAIN = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 99))
REFUSED = {
    "large.yaml": ("#" * (2**20 + 1), "may have 1 MiB"),
    "aliases.yaml": (ALIASES, "over 100,000 values"),
    "chain.yaml": (CHAIN, "deeper than 64"),
    "circle.yaml": ("a: &a [*a]", "needs a finished anchor"),
    "deep.yaml": ("[" * 100_000, "deeper than 64"),
    "deep.json": ("[" * 100_000, "deeper than 64"),
    "deep.toml": ("a = " + "[" * 100_000, "deeper than 64"),
    "twice.yaml": (HEAD + "  lead: {}", "line 5, at agents.lead: The key 'lead' appears twice"),
    "twice.json": ('{"agents": {"a": {}, "a": {}}}', "at agents.a: The key 'a' appears twice"),
    "two.yaml": (f"{HEAD}---\n{HEAD}", "line 6: A second document"),
    "tab.yaml": (HEAD + "\tsystem: Hi", "Indent with spaces, not tabs"),
    "colon.yaml": (HEAD + "    system: Rule: be brief", "text that has a colon in quotes"),
    "flow.yaml": (HEAD + "    mcp: {a: {url: ${URL}}}", "Put ${NAME} in quotes"),
    "fence.yaml": (f"```yaml\n{HEAD}```", "Remove the ``` lines"),
    "pasted.toml": ("version =\xa01", "no-break space"),
    "pasted.yaml": (HEAD.replace(" ", "\xa0", 1), "Line 1 has a no-break space"),
    "curly.json": ("{\u201cversion\u201d: 1}", "curly quotes"),
    "comment.json": ("// Ours\n{}", "JSON has no comments"),
    "comma.json": ('{\n"version": 1 "agents": {}}', "line 2"),
    "open.toml": ("version = 1\n[agents\n", "line 2"),
    "escape.yaml": ('a: "\\UFFFFFFFF"', "not valid YAML"),
    "hex.toml": ("version = 0x" + "f" * 4000, "A number is beyond 1e+308"),
    "huge.yaml": (HEAD + f"    limits: {{timeout: {10**309}}}", "A number is beyond 1e+308"),
    "empty.yaml": ("# nothing\n", "It is empty"),
    "list.json": ("[1]", "Expected a mapping"),
    "binary.yaml": ("\0\1\2", "not text"),
    "team.txt": (HEAD, "ends in one of .yaml, .yml, .toml, .json"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_file_that_cannot_be_read_is_named_with_the_cause(saved, name):
    text, cause = REFUSED[name]
    message = mistake(path := saved(text, name)).message
    assert message.startswith(str(path))
    assert cause in message


def test_a_missing_file_is_named(tmp_path):
    assert "gone.yaml: The file cannot be read: No such" in mistake(tmp_path / "gone.yaml").message


def test_a_mapping_that_holds_itself_is_refused():
    agent = {}
    agent["output"] = agent
    assert "deeper than 64" in mistake(team_of(lead=agent)).message


def test_a_mistake_carries_its_place_as_data(saved):
    path = saved(HEAD + "    tools:\n      - read_file\n      - read_flie\n")
    assert mistake(path).details == {"file": str(path), "line": 7, "place": "agents.lead.tools[1]"}
