import tomllib
import unicodedata

from hypothesis import given
from hypothesis import strategies as st

from fedcore_clients.toml_lines import pair
from tests.support.rig import seeded

TEXT = st.text(st.characters(max_codepoint=0x17F))
VALUES = st.recursive(
    TEXT | st.booleans() | st.integers() | st.floats(allow_nan=False),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=6,
)


@seeded
@given(TEXT, VALUES)
def test_any_pair_reads_back_from_one_line_with_no_control_character(name, value):
    line = pair(name, value)
    assert tomllib.loads(line) == {name: value}
    assert "Cc" not in map(unicodedata.category, line)
