import re
import runpy
from pathlib import Path

from tests.support.commands import fedcore

DOCS = Path(__file__).parents[2] / "docs"


def test_the_page_of_options_is_current_and_describes_every_one():
    page = runpy.run_path(str(DOCS / "generate_options.py"))["render"]()
    assert (DOCS / "options.md").read_text(encoding="utf-8") == page, "Run: python docs/generate_options.py"
    assert "| None |" not in page


def test_the_examples_on_the_pages_about_plugins_and_python_run(tmp_path, monkeypatch, capsys):
    page = "".join((DOCS / name).read_text(encoding="utf-8") for name in ("plugins.md", "python.md"))
    for text, name in re.findall(r"(?s)```\w+\n(# (\w+\.\w+)\n.*?)```", page):
        (tmp_path / name).write_text(text, encoding="utf-8")
    (tmp_path / "points.csv").write_text("".join(f"{x / 99},{x % 7 / 7},{x / 99 - x % 7 / 7}\n" for x in range(200)))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    assert fedcore("simulate", "job.toml", "--out", "run").status == 0
    runpy.run_path("experiment.py")
    assert capsys.readouterr().out.count("'loss'") == 2
    assert runpy.run_path("digits.py")["run"].metrics["accuracy"] > 0.9


def test_every_link_between_pages_leads_to_a_file_and_a_heading():
    for page in [DOCS.parent / "README.md", *DOCS.glob("*.md"), *DOCS.parent.glob("examples/*/README.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / (file or page.name)
            assert target.exists(), f"{page.name}: {file}"
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8"))
                slugs = [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]
                assert anchor in slugs, f"{page.name}: {file}#{anchor}"
