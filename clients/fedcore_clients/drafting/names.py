"""What a column's name suggests that it holds."""

import re

_NUMBER = r"(id|identifier|no|nr|nbr|num|number|nummer|numero|code|key|barcode|ref|reference|hash|anon|pseudonym)"
_PATIENT = re.compile(
    r"(unique|bcr|anon|pseudo|hashed)?((patient(en|e)?|paciente|paziente|pat|pt|u?subj|subject|participant|person"
    rf"|proband|medicalrecord|nhs)({_NUMBER}{{1,3}}|name)|(pid|mrn|ssn|ipp|nhi|pseudonym){_NUMBER}?)"
    r"|patient|subject|subj|participant|person"
)
_RECORD = re.compile(rf"(record|study|case|chart){_NUMBER}|id")
_SITE = re.compile(
    r"(study|trial|recruiting)?(site|hospital|hosp|centre|center|clinic|institution|facility)(id|no|nr|num|number|code|name)?"
)
_CONTACT = {
    *("mrn", "ssn", "uuid", "guid", "passport", "name", "surname", "firstname", "lastname", "initials"),
    *("phone", "telephone", "email", "address", "street", "postcode", "postal", "zip", "zipcode"),
    *("forename", "vorname", "nachname", "prenom", "prénom", "apellido", "apellidos", "cognome", "telefon", "adresse"),
}
_DATE = re.compile(r"(?!(up|candi|vali|exu|transu|se|man)date)\w*(date|datum)|date\w*|dob|dod|fecha|birthday|timestamp")
_AMOUNT = {"num", "number", "count", "score", "age", "hours", "days", "weeks", "months", "years", "dose"}
_ABSENCE = re.compile(
    r"\w*(censor|censur|zensi|alive|survi|[uü]berleb)\w*|cens|cnsr|surv|living|lebend|vivant|vivo|vital\w*|\w*free|not?|non"
)
_NOT_PATIENTS = {
    *(
        "site",
        "centre",
        "center",
        "clinic",
        "inst",
        "institution",
        "facility",
        "practice",
        "ward",
        "unit",
        "department",
    ),
    *("hospital", "hosp", "town", "city", "country", "state", "occupation"),
    *("doctor", "physician", "surgeon", "nurse", "provider", "caregiver", "clinician", "reader", "rater", "operator"),
    *("diagnosis", "diag", "dx", "icd", "drg", "procedure", "drug", "medication", "item", "concept", "test", "gene"),
    *("type", "category", "class", "group", "arm", "source", "disposition", "batch", "plate", "device", "bed", "room"),
    *("region", "county", "district", "village", "school", "cluster", "zip", "zipcode", "postcode", "postal", "trial"),
    *("count", "score", "age", "hours", "days", "weeks", "months", "years", "dose", "time", "day", "week", "year"),
}


def names_a_patient(name: str) -> bool:
    words = _words(name)
    return any(_PATIENT.fullmatch("".join(order)) for order in (words, words[::-1]))


def names_a_person(name: str) -> bool:
    """A patient, or a record that may be one patient's."""
    return names_a_patient(name) or _RECORD.fullmatch("".join(_words(name))) is not None


def names_something_else(name: str) -> bool:
    """Whether the name rules out patients: it has a word for a place, a carer, a code or a measurement."""
    return names_a_site(name) or not _NOT_PATIENTS.isdisjoint(_words(name))


def may_number_patients(name: str) -> bool:
    """In Britain a "hospital number" or a "unit number" is the patient's, and elsewhere the site's."""
    return re.fullmatch(r"(hospital|hosp|unit)(no|num|number)", "".join(_words(name))) is not None


def names_an_absence(name: str) -> bool:
    """Whether "yes" in such a column may mean that the event did not happen, as in "censored" or "alive"."""
    return any(map(_ABSENCE.fullmatch, _words(name)))


def names_a_site(name: str) -> bool:
    return _SITE.fullmatch("".join(_words(name))) is not None


def names_a_contact(name: str) -> bool:
    return not _CONTACT.isdisjoint(_words(name))


def names_a_key(name: str) -> bool:
    """Such a column may identify a row, or may hold a few codes, as "admission_type_id" does."""
    return _words(name)[-1:] in (["id"], ["identifier"], ["key"])


def names_a_date(name: str) -> bool:
    return any(map(_DATE.fullmatch, _words(name))) and not names_an_amount(name)


def names_an_amount(name: str) -> bool:
    return not _AMOUNT.isdisjoint(_words(name))


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
