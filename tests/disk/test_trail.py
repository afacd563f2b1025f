import errno
import hashlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from fedcore.api.errors import InputError, RunError
from fedcore.disk.trail import HEAD, Trail, account


@pytest.fixture
def trail(tmp_path):
    """Of five entries."""
    trail = Trail(tmp_path)
    trail.begin(late=False)
    for round in range(1, 5):
        trail.append("released", run=b"\xab", round=round, unknown=None)
    return trail


def lines(trail):
    return trail.path.read_bytes().splitlines(keepends=True)


def test_each_hash_is_as_the_manual_defines_it(trail):
    previous = b"0" * 64
    for line in lines(trail):
        previous = hashlib.sha256(previous + line[: line.rindex(b',"hash":')]).hexdigest().encode()
        assert json.loads(line)["hash"].encode() == previous
    found = trail.inspect()
    assert (found.breaks, found.head) == ([], (5, previous.decode()))
    assert list(found.events[-1]) == ["number", "time", "event", "run", "round", "hash"]
    assert (found.events[-1]["run"], found.events[-1]["round"]) == ("ab", 4)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda each: [line.replace(b'"round":2', b'"round":7') for line in each], "Line 3, entry 3, was changed"),
        (lambda each: each[:2] + each[3:], "Before line 3, entry 3 is missing"),
        (lambda each: each[2:], "Before line 1, entries 1 to 2 are missing"),
        (lambda each: [*each[:3], *each[2:]], "Line 4 is out of order"),
        (lambda each: [each[0], b"\xff\0\n", *each[1:]], "Line 2 is not an entry"),
        (lambda each: each[:3], "entries 4 to 5 are missing"),
        (lambda each: [*each[:4], each[4][:40]], "entry 5 is missing"),
        (lambda each: [], "entries 1 to 5 are missing"),
    ],
)
def test_a_break_shows_with_its_place_and_later_entries_never_hide_it(trail, change, said):
    trail.path.write_bytes(b"".join(change(lines(trail))))
    assert said in " ".join(trail.inspect().breaks)
    trail.append("ended")
    found = trail.inspect()
    assert said in " ".join(found.breaks)
    assert (found.events[-1]["number"], found.events[-1]["event"]) == (6, "ended")


def test_no_byte_can_change_unseen(trail):
    whole = trail.path.read_bytes()
    for place in range(len(whole)):
        trail.path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        assert trail.inspect().breaks, place


def test_a_last_entry_with_a_new_hash_disagrees_with_the_head(trail):
    *kept, last = lines(trail)
    body = last[: last.rindex(b',"hash":')].replace(b'"round":4', b'"round":9')
    forged = hashlib.sha256(json.loads(kept[-1])["hash"].encode() + body).hexdigest()
    trail.path.write_bytes(b"".join(kept) + body + f',"hash":"{forged}"}}\n'.encode())
    assert "Line 5" in trail.inspect().breaks[0]
    trail.append("ended")
    assert "Line 6" in trail.inspect().breaks[0]


@pytest.mark.parametrize("left", [None, b"", b'{"format": 1, "number": "5", "hash": ""}'])
def test_a_lost_head_is_a_break_for_good(trail, tmp_path, left):
    (tmp_path / HEAD).unlink() if left is None else (tmp_path / HEAD).write_bytes(left)
    assert "may have been cut off" in trail.inspect().breaks[0]
    trail.append("ended")
    assert trail.inspect().breaks == [f"Before line 6, {HEAD} was lost, so entries may have been cut off there."]


def test_a_kill_at_any_byte_of_an_append_leaves_a_whole_chain(trail, tmp_path):
    before, head = trail.path.read_bytes(), (tmp_path / HEAD).read_bytes()
    trail.append("killed")
    after = trail.path.read_bytes()
    for size in range(len(before), len(after) + 1):
        trail.path.write_bytes(after[:size])
        (tmp_path / HEAD).write_bytes(head)
        assert not trail.inspect().breaks
        trail.append("next")
        found = trail.inspect()
        assert not found.breaks
        assert [event["event"] for event in found.events[5:]] == ["killed"] * (size == len(after)) + ["next"]


def test_a_full_disk_is_an_error_and_leaves_the_trail_as_it_was(trail):
    before = trail.path.read_bytes()
    full = mock.patch("fedcore.disk.trail.sync", side_effect=OSError(errno.ENOSPC, "No space left on device"))
    with full, pytest.raises(RunError, match="No space left"):
        trail.append("lost")
    assert trail.path.read_bytes() == before
    trail.append("kept")
    assert not trail.inspect().breaks


def test_processes_and_threads_append_at_once_while_another_reads(tmp_path):
    code = (
        "import sys, pathlib\nfrom fedcore.disk.trail import Trail\n"
        "for n in range(100): Trail(pathlib.Path(sys.argv[1])).append('written', who=sys.argv[2], n=n)"
    )
    writers, trail = [subprocess.Popen([sys.executable, "-c", code, tmp_path, who]) for who in "ab"], Trail(tmp_path)

    def write(who):
        for n in range(100):
            trail.append("written", who=who, n=n)
            assert n % 10 or not trail.inspect().breaks

    with ThreadPoolExecutor() as pool:
        list(pool.map(write, "cd"))
    assert [writer.wait(120) for writer in writers] == [0, 0]
    found = trail.inspect()
    assert not found.breaks and len(found.events) == 401
    for who in "abcd":
        assert [event["n"] for event in found.events if event.get("who") == who] == list(range(100))


def test_the_latest_event_of_a_kind_is_found_behind_long_lines(trail):
    for size in (1, 4000, 4096, 20_000):
        trail.append("offered", job='"event":"released"' + "\n" * size)
    assert (trail.latest("released")["round"], trail.latest("trail_began")["number"]) == (4, 1)
    assert trail.latest("ended") is None and not trail.inspect().breaks


def test_only_a_trail_that_came_after_its_folder_says_late(trail, tmp_path):
    (tmp_path / "old").mkdir()
    (old := Trail(tmp_path / "old")).append("renewed")
    assert (old.read()[0]["late"], trail.read()[0].get("late")) == (True, None)


def test_a_later_format_is_refused_and_left_alone(trail, tmp_path):
    (tmp_path / HEAD).write_text('{"format": 9}')
    for use in (trail.read, lambda: trail.append("ended")):
        with pytest.raises(InputError, match="format 9, from a later"):
            use()
    assert len(lines(trail)) == 5


def test_the_account_names_the_person_behind_sudo():
    with mock.patch.dict(os.environ, SUDO_USER="a-steward"):
        assert account().startswith("a-steward (as ")
