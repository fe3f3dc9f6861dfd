"""The manual's links, source paths, commands and names are those of this tree."""

import re
import shlex
from pathlib import Path

import pytest

import rankwise as rw
from rankwise.cli.app import _COMMANDS, _app, run
from rankwise.cli.run import with_delimiter

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def text_of(page):
    return page.read_text(encoding="utf-8")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", CODE_BLOCK.sub("", text_of(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def commands(page):
    """The arguments of each `rankwise` command in the page's shell blocks."""
    for language, block in CODE_BLOCK.findall(text_of(page)):
        for line in block.replace("\\\n", " ").splitlines():
            if language == "sh" or (language == "console" and line.startswith("$ ")):
                words = shlex.split(line, comments=True)
                if "rankwise" in words:
                    yield words[words.index("rankwise") + 1 :]


def parse(arguments):
    name, *rest = arguments
    _app(chosen=[name]).parse_args([name, *(with_delimiter(rest) if name == "run" else rest)])


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", CODE_BLOCK.sub("", text_of(page))):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_commands_parse():
    found = [arguments for page in PAGES for arguments in commands(page)]
    assert {name for name, *_ in found} == set(_COMMANDS)
    for arguments in found:
        parse(arguments)


@pytest.mark.parametrize("name", _COMMANDS)
def test_help_explains_every_flag_and_gives_an_example(name):
    app = _app(chosen=[name])
    assert [
        each.name
        for each in app[name].assemble_argument_collection(parse_docstring=True)
        if each.show and not each.parameter.help
    ] == []
    example = re.search(r"For example: rankwise (.*)", app[name].help)
    assert example
    parse(shlex.split(example[1]))


def test_a_value_without_its_flag_points_to_the_help(capsys):
    assert run(["train", "my-model"]) == 2
    assert re.search("my-model.*rankwise train --help", capsys.readouterr().err)


def test_source_files_exist():
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", text_of(ROOT / "docs/architecture.md"))
    assert paths
    assert [path for path in paths if not any((top / path).exists() for top in (ROOT, ROOT / "src/rankwise"))] == []


def test_the_manual_names_every_public_name_and_no_other():
    assert {name for page in PAGES for name in re.findall(r"\brw\.(\w+)", text_of(page))} == set(rw.__all__)
