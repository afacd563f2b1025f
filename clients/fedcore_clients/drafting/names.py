"""What a column's name suggests that it holds."""

import re

_NUMBER = r"(id|no|nr|num|number|code|key)"
_PERSON = re.compile(
    rf"(patient|pat|pt|u?subj|subject|participant|person|record|medicalrecord|study|case|nhs|chart){_NUMBER}"
    r"|patient|subject|participant|id|pid|mrn"
)
_SITE = re.compile(
    r"(study|trial|recruiting)?(site|hospital|hosp|centre|center|clinic|institution|facility)(id|no|nr|num|number|code|name)?"
)
_CONTACT = {
    *("mrn", "ssn", "uuid", "guid", "passport", "name", "surname", "firstname", "lastname", "initials"),
    *("phone", "telephone", "email", "address", "street", "postcode", "postal", "zip", "zipcode"),
}
_DATE = re.compile(r"(?!(up|candi|vali|exu|transu|se|man)date)\w*(date|datum)|date\w*|dob|dod|fecha|birthday|timestamp")
_AMOUNT = {"num", "number", "count", "score", "age", "hours", "days", "weeks", "months", "years", "dose"}


def names_a_person(name: str) -> bool:
    return _PERSON.fullmatch("".join(_words(name))) is not None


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
