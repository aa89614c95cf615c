"""How a column's name, or a single value, gives away that it stands for a person."""

import re
import unicodedata
from collections.abc import Collection

# A value that fewer rows or people hold could identify them, so it is never told or stored.
FEWEST = 5
_WHO = (
    "patient|person|customer|client|subject|participant|respondent|user|member|employee|student"
    "|applicant|beneficiary|subscriber|insured|borrower|donor|(account|card|policy) ?holder"
)
_KEY = r"id|identifier|no|nr|num|number|#|key|code|ref|name"
_SUBJECT = re.compile(rf"({_WHO}) ?({_KEY})|mrn|ssn")
_DETAIL = re.compile(
    r"((first|last|full|given|group|middle|maiden|nick|sur|fore) ?)?name"
    r"|(.* )?(e ?mail|(tele)?phone|mobile|fax|address|street|passport|iban|uuid|guid|mrn|ssn)"
    rf"( ?({_KEY}|address))?|(account|card|policy|insurance|licen[cs]e|national|nhs|tax) ?({_KEY})"
)
_OTHER_PERSON = re.compile(
    r"(.* )?(doctor|physician|surgeon|nurse|clinician|agent|manager|author|owner|guardian"
    rf"|spouse|next of kin)( ?({_KEY}))?"
)
_THING = re.compile(
    r"(.* )?(ward|department|dept|unit|hospital|clinic|site|branch|store|diagnos[ie]s|dx|diag|icd"
    r"|drg|procedure|drug|medication|disease|condition|country|nationality|state|region|province"
    r"|county|district|city|zip|zipcode|postcode|product|item|brand|model|type|category|status"
    r"|group|level|grade|stage|occupation|job|education|language|sex|gender|race|ethnicity"
    r"|specialty|currency|colou?r|month|weekday|year)s? ?\d*( ?(name|code|id|no|number))?"
)
# Names of columns whose values stand for one row or one person, and of those that hold codes.
_ID_NAME = re.compile(
    r"id|(.* )?(uuid|guid|mrn|ssn)|unnamed: \d+|index"
    r"|(row|record|case|patient|person|customer|account|subject|sample|user) ?(id|no|nr|number|#)"
)
_CODE_NAME = re.compile(r"(.* )?(id|identifier|zip|zipcode|postcode|code)|id .*")
# In lower case. Arrow reads this pattern too.
IDENTIFIER = (
    r"[^ @]@[^ @]+\.[a-z]{2}"  # an e-mail address
    r"|\b\d{3}-\d\d-\d{4}\b|\b\d{3}\)?[-. ]\d{3}[-. ]\d{4}\b|^\+\d[\d ()-]{8,}$"  # SSN, telephone
    r"|\b[0-9a-f]{8}-[0-9a-f]{4}-[0-9a-f]{4}-|^[a-z]{2}\d\d( ?[0-9a-z]{4}){1,2}( ?\d{4}){2}"  # IBAN
    r"|^(patient|person|customer|subject|participant|user|member)[ _#-]*\d+$"
)
_SERIAL = re.compile(r"[a-z#]{0,5}[-_ /]?\d[\d -]{5,}[a-z]?|[a-z#]{1,5}[-_ /]?\d{4,}")
_FULL_NAME = re.compile(r"[^\W\d_][\w'.-]*(,? [^\W\d_][\w'.-]*){1,3}( \d+)?")
# Without a dot, "mr" and "ms" begin scans and diagnoses too.
_TITLED = re.compile(r"((dr|dra|prof|mrs|mme|herr|frau)(\. ?| )|(mr|ms)\. ?)[^\W\d_]")
_DIAGNOSIS_CODE = re.compile(r"[a-z]\d\d(\.?\d{1,2})?")


def words_of(name: str) -> str:
    parted = re.sub("(?<=[a-z])(?=I[Dd]$|Name$|Number$)|[_-]", " ", name.strip())
    return " ".join(unicodedata.normalize("NFC", parted).casefold().split()).rstrip(".")


def names_subject(name: str) -> bool:
    """Whether a column of this name says whose row it is, as patient_id does."""
    return bool(_SUBJECT.fullmatch(words_of(name)))


def names_detail(name: str) -> bool:
    """Whether it holds what finds a person, as surname and email do."""
    return bool(_DETAIL.fullmatch(words_of(name)))


def names_other_person(name: str) -> bool:
    """Whether it holds someone whom many rows share, as doctor does."""
    return bool(_OTHER_PERSON.fullmatch(words_of(name)))


def names_things(name: str) -> bool:
    """Whether it is a usual name for categories, as ward and country are."""
    return bool(_THING.fullmatch(words_of(name)))


def names_row_id(name: str) -> bool:
    """Whether it tells rows or people apart, as index and record_id do."""
    return bool(_ID_NAME.fullmatch(words_of(name)))


def names_code(name: str) -> bool:
    """Whether its numbers are codes, as those of zip and ward_id are."""
    return bool(_CODE_NAME.fullmatch(words_of(name)))


def is_identifier(value: str) -> bool:
    return bool(re.search(IDENTIFIER, value[:300]))


def look_personal(values: Collection[str]) -> bool:
    """Whether nearly all are written as full names or serial numbers are, which proves little."""
    alike = sum(bool(_FULL_NAME.fullmatch(v[:100]) or _SERIAL.fullmatch(v[:100])) for v in values)
    return alike >= 0.8 * len(values) > 0


def are_titled(values: Collection[str]) -> bool:
    """Whether most begin with a person's title, as "dr. smith" does."""
    return 2 * sum(bool(_TITLED.match(value)) for value in values) > len(values)


def look_like_diagnoses(values: Collection[str]) -> bool:
    """As I10 and E11.9 do. P01, P02 and so on all begin alike, and count something."""
    codes = [value for value in values if _DIAGNOSIS_CODE.fullmatch(value)]
    return len(codes) >= 0.8 * len(values) and len({code[0] for code in codes}) > 2
