"""What the pages name is there: files, headings, commands, flags, keys and `make` targets."""

import json
import re
import runpy
import tomllib
from urllib.parse import unquote

import pytest

from fedcore.trusted.owner.policy import Policy
from tests.docs import manual, parsing
from tests.docs.manual import ROOT

each_page = pytest.mark.parametrize("page", manual.PAGES)


def links(page):
    """The file and the anchor of each link within the project."""
    text = re.sub(r"`[^`]*`", "", manual.prose(page))
    for target in re.findall(r"\]\(([^)\s]+)", text) + re.findall(r"(?m)^\[[^\]]+\]: (\S+)", text):
        if not re.match(r"https?:|mailto:", target):
            file, _, anchor = unquote(target).partition("#")
            yield ((ROOT / page).parent / file if file else ROOT / page).resolve(), anchor


def code(page):
    """Each span of code in the prose, and each line of a shell block."""
    blocks = manual.blocks(page, *manual.SHELLS)
    return manual.spans(page) + [line for block in blocks for line in block.text.replace("\\\n", "").splitlines()]


@each_page
def test_every_link_leads_to_a_file_and_a_heading(page):
    for file, anchor in links(page):
        assert file.is_relative_to(ROOT.resolve()) and file.exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", manual.prose(file))
            assert anchor in [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings], file


def test_the_readme_links_to_every_page_of_the_docs():
    assert {page.resolve() for page in ROOT.glob("docs/*.md")} - {file for file, _ in links("README.md")} == set()


@each_page
def test_a_block_that_is_not_run_holds_only_output(page):
    for block in manual.blocks(page):
        if block.language == "json":
            json.loads(block.text)
        elif block.language not in (*manual.SHELLS, "python", "toml"):
            assert block.language in ("", "text"), block.place
            assert not re.search(r"(?m)^(\$ |fedcore |python |import |\[[\w.]+\]$)", block.text), block.place


@pytest.mark.parametrize("page", [*manual.PAGES, "examples/deployment/run.sh"])
def test_every_command_and_flag_that_is_named_exists(page):
    for line in code(page) if page.endswith(".md") else manual.read(page).splitlines():
        if command := re.search(r"(?:^|^\$ |^ +|&& )fedcore ([^#]*)|^((?:server|client) [a-z].*)", line):
            assert not parsing.unknown_flags(re.sub(r"[\[\]]", "", command[1] or command[2]).split()), line


@each_page
def test_every_source_file_target_and_extra_that_is_named_exists(page):
    text = "\n".join(code(page))
    packages = "|".join(path.parent.name for path in ROOT.glob("fedcore/*/__init__.py"))
    paths = re.findall(r"(?<![\w/])(?:benchmarks|docs|examples|fedcore|tests)/[\w/.-]*", text)
    paths += [f"fedcore/{path}" for path in re.findall(rf"(?m)^(?:{packages})/[\w/]+\.py$", text)]
    paths += [f"{module.replace('.', '/')}.py" for module in re.findall(r"python -m (tests\.[\w.]+)", text)]
    # An example's data is made by its prepare.py.
    assert [path for path in paths if "/data/" not in path and not (ROOT / path).exists()] == []
    assert set(re.findall(r"(?m)^make (\w+)", text)) <= set(re.findall(r"(?m)^(\w+):", manual.read("Makefile")))
    extras = tomllib.loads(manual.read("pyproject.toml"))["project"]["optional-dependencies"]
    assert set(re.findall(r"pip install[^#\n]*\[(\w+)\]", text)) <= extras.keys()


def test_every_key_that_is_named_is_a_jobs_or_a_policys():
    keys = set()
    for section in manual.read("docs/options.md").split("\n## `[")[1:]:
        table = section.partition("]")[0]
        keys |= {table, *(f"{table}.{key}" for key in re.findall(r"(?m)^\| `(\w+)`", section))}
    for table, field in Policy.model_fields.items():
        keys |= {f"{table}.{key}" for key in getattr(field.annotation, "model_fields", ())}
    tables = "|".join({key.partition(".")[0] for key in keys})
    named = re.compile(rf"(?:--set )?((?:{tables})\.(?!(?:name|md|py|toml|json|csv|safetensors)\b)\w+)")
    found = {(page, key[1]) for page in manual.PAGES for span in manual.spans(page) if (key := named.match(span))}
    assert len(found) > 50
    assert {(page, key) for page, key in found if key not in keys} == set()


def test_the_page_of_options_is_current_and_describes_every_one():
    page = runpy.run_path(str(ROOT / "docs/generate_options.py"))["render"]()
    assert manual.read("docs/options.md") == page, "Run: python docs/generate_options.py"
    assert "| None |" not in page
