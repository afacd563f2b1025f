import pytest

from fedcore import Job
from fedcore.api import InputError, jobfile

JOB = '[app]\nname = "tabular"\nlabel = "y"\ncolumns = { x = {} }\n'


@pytest.mark.parametrize("line", ["a." * 100_000 + "a = 1", "[" + "'a' . " * 100 + "a]", "a = " + "[" * 99 + "]" * 99])
def test_deep_nesting_is_refused_however_it_is_written(line):
    with pytest.raises(InputError, match="nested too deeply"):
        jobfile.parse(line, "The job")


@pytest.mark.parametrize("line", ['a = "\\"{}"', "'{}' = 1", "a = 1 # {}", 'a = """\n"{}""""', "a = '''\n{}'''"])
def test_dots_in_text_are_not_nesting(line):
    assert len(jobfile.parse(line.format("a." * 500), "The job")) == 1


def test_deep_nesting_on_the_command_line_is_text_or_refused(tmp_path):
    assert jobfile.parse_value("[" * 5000) == "[" * 5000
    (path := tmp_path / "job.toml").write_text(JOB)
    with pytest.raises(InputError, match="nested so deeply"):
        Job.load(path, {"rounds." * 5000 + "a": 1})


def test_only_the_first_hundred_mistakes_are_looked_up(tmp_path):
    (path := tmp_path / "job.toml").write_text(JOB + "".join(f"key{number} = 1\n" for number in range(130)))
    with pytest.raises(InputError) as refusal:
        Job.load(path)
    assert str(refusal.value).splitlines()[100:] == [f"{path}: and 30 more."]


@pytest.mark.parametrize("key", ["app.reading.header", "strategy.tau"])
def test_an_option_too_large_to_compute_with_is_refused(tmp_path, key):
    (path := tmp_path / "job.toml").write_text(JOB + '[strategy]\nname = "fedadam"\n')
    with pytest.raises(InputError, match=rf"{key}: .*less than or equal"):
        Job.load(path, {key: 2**63})
