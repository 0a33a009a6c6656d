import os

import pytest

from retinue.testing import call
from tests.teams.kit import ask, results, use, user_of


@pytest.fixture
def folder(tmp_path):
    """`work`, with links that lead out to `work-2`, whose name begins alike."""
    inside, outside = tmp_path / "work", tmp_path / "work-2"
    (inside / "src").mkdir(parents=True)
    outside.mkdir()
    (outside / "private").write_text("hidden words")
    (inside / "src/a.py").write_text("one\nTwo words\n")
    (inside / "door").symlink_to(outside)
    (inside / "window").symlink_to(outside / "private")
    (inside / "dangling").symlink_to(outside / "new")
    (inside / "loop").symlink_to("loop")
    return inside


OTHER_ARGUMENTS = {
    "read_file": {},
    "list_files": {},
    "search_files": {"text": "hidden"},
    "write_file": {"content": "changed"},
    "edit_file": {"old": "hidden", "new": "changed"},
}


@pytest.mark.parametrize("tool", OTHER_ARGUMENTS)
async def test_no_path_leaves_the_folder(folder, tool):
    outside = folder.with_name("work-2")
    paths = ["..", "../work-2/private", "src/../../work-2/new", str(outside / "private")]
    paths += ["door", "door/private", "door/new", "window", "dangling", "loop/../window"]
    calls = [call(tool, path=path, **OTHER_ARGUMENTS[tool]) for path in paths]
    result = await ask(user_of(folder, *calls), approve=lambda request: True)
    assert ["inside the folder" in each.content for each in results(result.turn)] == [True] * 10
    assert {path.name: path.read_text() for path in outside.iterdir()} == {
        "private": "hidden words"
    }


async def test_a_write_does_not_pass_through_a_hard_link(folder):
    (folder / "twin").hardlink_to((folder / "window").resolve())
    await use(folder, "write_file", path="twin", content="changed")
    assert [(folder / name).read_text() for name in ("twin", "window")] == [
        "changed",
        "hidden words",
    ]


async def test_a_search_passes_over_links_out_binaries_pipes_and_private_files(folder):
    os.mkfifo(folder / "pipe")
    (folder / ".git").mkdir()
    for name, data in {"image": b"words\0", ".env": b"words", ".git/log": b"words"}.items():
        (folder / name).write_bytes(data)
    assert (await use(folder, "search_files", text="WORDS")).content == "src/a.py:2: Two words"


@pytest.mark.parametrize("glob", ["*.py", "**/*.py", "src/*.py", "src/**/*.py", "a.py"])
async def test_a_glob_is_read_as_models_write_it(folder, glob):
    assert (await use(folder, "list_files", glob=glob)).content == "src/a.py"


async def test_a_file_is_read_by_any_name_that_stays_inside(folder):
    (folder / "alias").symlink_to("src/a.py")
    for path in ("alias", "src/../src/a.py", str(folder / "src/a.py")):
        assert (await use(folder, "read_file", path=path, from_line=2)).content == "2\tTwo words"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("~{ab~} Ã©Ã©Ã©§¶¶¶ ▓▓▓", "utf-8"),
        ("Søren på Ærø, très naïve, £5", "cp1252"),
        ("Proszę odpowiadać po polsku, zażółć", "cp1250"),
        ("Отвечай по-русски, пожалуйста", "cp1251"),
        ("日本語で答えてください", "cp932"),
    ],
)
async def test_text_is_read_in_its_own_encoding(folder, text, encoding):
    (folder / "note").write_bytes(text.encode(encoding))
    assert (await use(folder, "read_file", path="note")).content == f"1\t{text}"


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("gone", "'gone': No such file"),
        ("src", "is a folder"),
        ("pipe", "not a regular file"),
        ("huge", "limit of 32 MiB"),
        ("a\0b", "not a valid path"),
    ],
)
async def test_what_cannot_be_read_is_an_error_with_its_cause(folder, path, cause):
    os.mkfifo(folder / "pipe")
    with (folder / "huge").open("wb") as file:
        file.truncate(32 * 2**20 + 1)
    result = await use(folder, "read_file", path=path)
    assert result.is_error
    assert cause in result.content


async def test_pages_are_capped_and_lose_nothing(folder):
    (folder / "long").write_text("x" * 70_000 + "\n" + "y\n" * 5000)
    calls = [call("read_file", path="long", page=page) for page in range(1, 6)]
    *pages, past = results((await ask(user_of(folder, *calls))).turn)
    assert max(len(page.content) for page in pages) < 30_100
    text = "".join(page.content for page in pages)
    assert (text.count("x"), text.count("\ty"), text.count("There is more")) == (70_000, 5000, 3)
    assert "The last is page 4" in past.content


async def test_nothing_changes_without_approval(folder):
    calls = [
        call("write_file", path="new", content=""),
        call("edit_file", path="src/a.py", old="one", new="1"),
        call("run_command", command="touch new"),
    ]
    result = await ask(user_of(folder, *calls))
    assert [each.is_error for each in results(result.turn)] == [True] * 3
    assert not (folder / "new").exists()
    assert (folder / "src/a.py").read_text() == "one\nTwo words\n"


async def test_a_write_makes_its_folders(folder):
    await use(folder, "write_file", path="a/b/c.txt", content="é")
    assert [(path.name, path.read_bytes()) for path in (folder / "a/b").iterdir()] == [
        ("c.txt", "é".encode())
    ]


async def test_edits_at_once_all_land_and_keep_the_mode_and_line_endings(folder):
    path = folder / "run.bat"
    path.write_bytes(b"".join(b"<%d>\r\n" % n for n in range(20)))
    path.chmod(0o750)
    calls = [call("edit_file", path="run.bat", old=f"<{n}>\n", new="a\nb\n") for n in range(20)]
    await ask(user_of(folder, *calls), approve=lambda request: True)
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"a\r\nb\r\n" * 20, 0o750)


async def test_an_edit_needs_one_match_or_every(folder):
    edit = {"path": "src/a.py", "new": "0"}
    assert "does not have" in (await use(folder, "edit_file", old="z", **edit)).content
    assert "3 times" in (await use(folder, "edit_file", old="o", **edit)).content
    await use(folder, "edit_file", old="o", every=True, **edit)
    assert (folder / "src/a.py").read_text() == "0ne\nTw0 w0rds\n"
