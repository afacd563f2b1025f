import uuid

import numpy as np
import pandas as pd
import pytest

from fedcore_clients.drafting.patients import find_patient
from fedcore_clients.tables import Reading, read_table

ROWS = 300
ROW = np.arange(ROWS)
WHO = ROW // 3
SCATTERED = np.random.default_rng(2).choice(np.arange(1000, 999_999), ROWS, replace=False)
SHUFFLED = np.random.default_rng(1).permutation(WHO)
"""As many values as there are patients, but shared by people of either sex."""
LETTERS = "ABCDEFGHJK"


@pytest.fixture
def found(tmp_path):
    def find(**columns):
        random = np.random.default_rng(0)
        traits = {"sex": random.choice(["F", "M"], ROWS)[WHO], "sbp": random.integers(90, 180, ROWS)}
        pd.DataFrame(columns | traits | columns).to_csv(tmp_path / "visits.csv", index=False)
        return find_patient(read_table(tmp_path / "visits.csv", ["sbp"], Reading(), everything=True))

    return find


@pytest.mark.parametrize("name", ["patient_id", "PatientID", "USUBJID", "MRN", "patient_nbr", "id", "ID paciente"])
@pytest.mark.parametrize("cells", [ROW, WHO, ROW // 50], ids=["unique", "three rows each", "six patients"])
def test_a_patient_is_found_by_the_name_of_the_column(found, name, cells):
    assert found(**{name: cells}) == name


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("donor_submitter_id", [f"XY-{each:04}" for each in WHO]),
        ("kod", [f"P{each}" for each in WHO]),
        ("pseudonym", [uuid.uuid5(uuid.NAMESPACE_OID, str(each)) for each in WHO]),
        ("konto", 4_000_000_001 + WHO * 7919),
        ("Hospital number", 5000 + WHO * 13),
        ("lfd", WHO + 1),
        *((name, SCATTERED[WHO]) for name in ("Patientennummer", "patient_code_anon", "unit_number", "RID", "account")),
        ("hosp_no", SCATTERED[WHO]),
        *((name, [f"{LETTERS[each % 10]} {LETTERS[each // 10]}son" for each in WHO]) for name in ("name", "nom")),
        ("nr_karty", [f"{LETTERS[each % 10] * 3}{SCATTERED[each] % 9999}" for each in WHO]),
    ],
)
def test_an_identifier_that_repeats_is_found_and_preferred_to_a_row_id(found, name, cells):
    assert found(id=ROW, **{name: cells}) == name


def test_the_patient_is_preferred_to_the_stay_and_to_the_family(found):
    assert found(stay_id=ROW // 2, member_id=ROW // 6) == "member_id"
    assert found(family_id=WHO, patient_id=ROW) == "patient_id"


def test_an_identifier_with_gaps_gives_way_to_one_that_every_row_has(found):
    assert found(id=ROW, case_id=np.where(ROW % 50, WHO, np.nan)) == "id"


@pytest.mark.parametrize("slip", ["", "12.1", "see notes"])
@pytest.mark.parametrize("name", ["study_id", "subject", "account"])
def test_one_odd_cell_does_not_hide_the_patients(found, name, slip):
    assert found(id=ROW, **{name: [slip, *SCATTERED[WHO[1:]]]}) == name


@pytest.mark.parametrize("row", [0, 2])
def test_one_slip_in_a_trait_does_not_hide_the_patients(found, row):
    sex = np.random.default_rng(0).choice(["F", "M"], ROWS)[WHO]
    sex[row] = "F" if sex[row] == "M" else "M"
    assert found(account=SCATTERED[WHO], sex=sex) == "account"
    assert found(account=SCATTERED[WHO], sex=np.where(row == ROW % 99, "M", "F")) is None


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("patient_id", [f"{each // 20 + 1}.{each % 20 + 1:02}" for each in WHO]),
        ("MRN", [f"{10_001 + 13 * each:,}" for each in WHO]),
    ],
)
def test_a_patients_number_may_look_like_a_fraction(found, name, cells):
    assert found(**{name: cells}) == name


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("site_id", ROW % 40),
        ("hospital_id", ROW % 40),
        ("treating_hospital_id", ROW % 40),
        ("hospital_no", ROW % 25),
        ("surgeon_id", ROW % 60),
        ("admission_type_id", ROW % 8),
        ("study_id", ROW % 3),
        ("patient", np.resize(["in", "out"], ROWS)),
        ("main", [f"{'CEIJK'[each % 5]}{100 + each}" for each in SHUFFLED]),
        ("alter", np.sort(np.random.default_rng(1).integers(20, 90, ROWS))),
        ("platelets", np.random.default_rng(1).integers(150, 400, ROWS)),
        (
            "job",
            [f"{LETTERS[each % 10]} {LETTERS[each // 10]}er" for each in SHUFFLED],
        ),
        ("patient", 11 + WHO / 10),
        ("weight", 50 + WHO / 4),
        ("volume", [f"{each}ml" for each in WHO]),
        ("seen", pd.Timestamp("2020-01-01") + pd.to_timedelta(WHO, "D")),
        ("token", [f"x{each}" for each in ROW]),
        ("patient_id", [""] * ROWS),
    ],
)
def test_a_site_a_category_a_measurement_or_a_row_id_is_no_patient(found, name, cells):
    assert found(**{name: cells}) is None
