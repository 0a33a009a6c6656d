"""The source has no import cycle, and no file reads another's private names."""

import pytest

from tests.structure import SOURCE, import_cycles, modules_in, private_reads


@pytest.fixture(scope="module")
def source():
    return modules_in(SOURCE)


def package(folder, **files):
    (folder / "p").mkdir()
    for name, text in files.items():
        (folder / "p" / f"{name}.py").write_text(text)
    return modules_in(folder / "p")


def test_no_modules_import_each_other_in_a_circle(source):
    assert "retinue.actors.mailbox" in source
    assert import_cycles(source) == []


def test_no_file_reads_the_private_names_of_another(source):
    assert private_reads(source) == []


@pytest.mark.parametrize(
    "back", ["import p.a", "if TYPE_CHECKING:\n from p.a import A", "def f():\n from p import a"]
)
def test_a_cycle_is_found_wherever_its_import_stands(tmp_path, back):
    modules = package(tmp_path, a="from p.b import B", b="from p import c", c=back, d="import p.a")
    assert import_cycles(modules) == [["p.a", "p.b", "p.c"]]


def test_a_private_name_is_found_unless_it_is_inherited_or_the_files_own(tmp_path):
    reader = "from p.a import _x\nother._y\nself._z\n_own = 1\nother._own"
    assert private_reads(package(tmp_path, a="", b=reader)) == ["p.b:1 _x", "p.b:2 _y"]
