"""One rule says what is a secret, wherever a setting is given."""

import gc

import pytest

from retinue import MCP, Agent, RetinueError, Supervisor, Team
from retinue.claude_code import ClaudeCode
from retinue.models import ChatCompletions
from retinue.testing import ScriptedModel, call
from tests.support.needs import posix_only
from tests.teams.kit import MODEL, results, team_of, use

KEY = "made-up-4711-value"

SECRET_NAMES = """
    OPENAI_API_KEY OPENAI_KEY_PROD API_KEY_2 APIKEY apiKey API_KEYS API_TOKENS GITHUB_TOKEN
    GITHUB_PAT GITHUB_OAUTH AWS_SECRET_ACCESS_KEY AWS_BEARER_TOKEN_BEDROCK VAULT_SECRET_ID
    SECRET_KEY_BASE PGPASSWORD MYSQL_PWD DB_PASS SSHPASS GPG_PASSPHRASE REDISCLI_AUTH
    DOCKER_AUTH_CONFIG npm_config__authToken Authorization Cookie AZURE_CREDENTIALS KEY
"""
SECRETS = [(name, "{}") for name in SECRET_NAMES.split()] + [
    ("Authorization", "Basic {}"),
    ("GATEWAY", "Bearer {}"),
    ("DATABASE_URL", "postgres://shop:{}@db/shop"),
    ("DATABASE_URL", "shop:{}@tcp(db:3306)/shop"),
    ("REDIS_URL", "redis://:{}@cache"),
    ("TOKEN_URL", "https://example.com/token?scope=all&client_secret={}"),
    ("JDBC", "jdbc:postgresql://db/shop?user=shop&password={}"),
    ("LIBPQ", "host=db password={} dbname=shop"),
    ("ODBC", "Server=db;Uid=shop;Pwd={};"),
    ("OTEL_EXPORTER_OTLP_HEADERS", "team=shop,api-key={}"),
    ("ANTHROPIC_CUSTOM_HEADERS", "X-Api-Key: {}"),
    ("SETTINGS", '{{"user": "shop", "password": "{}"}}'),
    ("HOOK", "https://hooks.slack.com/services/{}"),
    ("IDENTITY", "-----BEGIN PRIVATE KEY----- {} -----END PRIVATE KEY-----"),
]
ORDINARY = [
    ("GIT_AUTHOR_NAME", "Some Words"),
    ("GIT_AUTHOR_EMAIL", "someone@example.com"),
    ("GIT_CONFIG_KEY_0", "url.https://example.com/.insteadOf"),
    ("GIT_ASKPASS", "some-helper"),
    ("CI_COMMIT_TITLE", "auth: refactor the Bearer authentication"),
    ("MAX_TOKENS", "100000000"),
    ("CLAUDE_CODE_MAX_OUTPUT_TOKENS", "100000000"),
    ("TOKENIZERS_PARALLELISM", "disabled"),
    ("TOKEN_URL", "https://example.com/token"),
    ("KEYBOARD", "international"),
    ("MONKEY", "capuchin"),
    ("SORT_KEY", "created_at"),
    ("SSH_AUTH_SOCK", "/run/agent.sock"),
    ("AUTH_MODE", "anonymous"),
    ("PASSWORD_FILE", "/run/secrets/db"),
    ("GOOGLE_APPLICATION_CREDENTIALS", __file__),
    ("DATABASE_URL", "postgres://shop@db:5432/shop"),
    ("REGISTRY", "https://example.com:8443/@scope/name"),
    ("MIRROR", "https://[::1]:8443/some/@scope/name"),
]


def in_a_team_file(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    server = {"command": ["server"], "env": {"SETTING": f"${{{name}}}"}}
    return Team.load(team_of(lead={"model": MODEL, "mcp": {"server": server}}))


HOLDERS = {
    "mcp env": lambda name, value, _: MCP(command=["server"], env={name: value}),
    "mcp header": lambda name, value, _: MCP(url="http://localhost/mcp", headers={name: value}),
    "model header": lambda name, value, _: ChatCompletions(
        "small", base_url="http://localhost/v1", api_key="", headers={name: value}
    ),
    "claude code": lambda name, value, _: ClaudeCode(env={name: value}, inherit_env=False),
    "team file": in_a_team_file,
}


async def shown(text):
    """What a model reads when a tool returns `text`."""

    async def say() -> str:
        return text

    async with Supervisor() as s:
        agent = s.spawn(Agent(ScriptedModel([call(say), "Done."]), tools=[say]))
        return results((await agent.ask("Go.")).turn)[0].content


@pytest.fixture(autouse=True)
def no_secret_outlives_its_test():
    yield
    gc.collect()


@pytest.mark.parametrize("holder", HOLDERS.values(), ids=HOLDERS)
async def test_secrets_are_blanked_and_other_settings_are_not(holder, monkeypatch):
    for number, (name, form) in enumerate(SECRETS):
        _held = holder(name, form.format(key := f"{number}-{KEY}-{number}"), monkeypatch)
        assert (name, await shown(f"It is {key}.")) == (name, "It is [redacted].")
    for name, value in ORDINARY:
        _held = holder(name, value, monkeypatch)
        assert (name, await shown(value)) == (name, value)


@posix_only("a shell and process groups")
async def test_a_command_gets_every_variable_but_the_secrets(tmp_path, monkeypatch):
    for name, form in SECRETS:
        monkeypatch.setenv(name, form.format(KEY))
    monkeypatch.setenv("SHORT", "mysql://root:pw@db/shop")
    monkeypatch.setenv("UNNAMED", f"ghp_{'a1' * 18}")
    passed = (await use(tmp_path, "run_command", command="env")).content
    assert [each for each in (KEY, "[redacted]", "SHORT=", "UNNAMED=") if each in passed] == []
    for name, value in ORDINARY:
        monkeypatch.setenv(name, value)
    passed = (await use(tmp_path, "run_command", command="env")).content.split("\n")
    assert [name for name, value in ORDINARY if f"{name}={value}" not in passed] == []


async def test_ordinary_words_in_a_secret_stay_legible():
    env = {"DB_PASSWORD": "correct horse batteries", "DB": "postgres://postgres:postgres@db"}
    _held = MCP(command=["server"], env=env)
    assert await shown("batteries for postgres") == "batteries for postgres"


async def test_a_password_may_have_a_slash_and_a_port_is_none():
    env = {"DB": "postgres://shop:made/up+word=@db/shop", "SITE": "http://host:3000?to=someone@x"}
    _held = MCP(command=["server"], env=env)
    assert await shown("made/up+word= 3000?to=someone") == "[redacted] 3000?to=someone"


async def test_a_password_is_blanked_as_written_in_its_url_and_as_meant():
    _held = MCP(command=["server"], env={"DB": "postgres://shop:made%2Fup@word@db/shop"})
    assert await shown("made%2Fup@word made/up@word") == "[redacted] [redacted]"


async def test_a_secret_that_holds_another_is_blanked_whole():
    keys = [KEY + "x" * length for length in range(20)]
    _held = MCP(command=["server"], env={f"TOKEN_{n}": key for n, key in enumerate(keys)})
    assert await shown(keys[-1]) == "[redacted]"


async def test_a_models_url_and_proxy_may_hold_secrets():
    url, proxy = f"http://localhost/v1?key={KEY}", "http://shop:proxy-words@localhost"
    _held = ChatCompletions("small", base_url=url, api_key="", proxy=proxy)
    assert await shown(f"{KEY} proxy-words") == "[redacted] [redacted]"


async def test_a_header_that_a_team_file_fills_with_words_is_no_secret(monkeypatch):
    monkeypatch.setenv("SHOP", "Corner Shop")
    model = {"name": MODEL, "headers": {"X-Title": "${SHOP}"}}
    _held = Team.load(team_of(lead={"model": model}))
    assert await shown("Corner Shop") == "Corner Shop"


def test_an_errors_details_follow_the_rule():
    secret = dict.fromkeys(SECRET_NAMES.split(), KEY)
    ordinary = dict(ORDINARY) | {"key": "order-42", "input_tokens": 5, "has_password": True}
    details = RetinueError("No.", details=secret | ordinary).to_dict()["details"]
    assert details == dict.fromkeys(secret, "[redacted]") | ordinary
