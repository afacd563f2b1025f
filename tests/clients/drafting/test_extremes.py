from fedcore_clients.tabular import Tabular


def test_a_column_of_numbers_beyond_any_float_is_left_out_of_a_draft(tmp_path):
    rows = "".join(f"{n % 2},{20 + n % 17},{n % 3 + 1}e999\n" for n in range(60))
    (path := tmp_path / "table.csv").write_text(f"died,age,huge\n{rows}")
    draft, _ = Tabular.draft(path, {"app": {"name": "tabular", "label": "died"}, "simulation": {"data": path.name}})
    assert "\n#   huge: " in draft and "\nage = " in draft
