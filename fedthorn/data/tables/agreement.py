"""One schema from what the sites say of their columns, of which a few may be lies."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from pydantic import TypeAdapter, ValidationError

from fedthorn.data.readers.tables.headers import MAX_COLUMNS
from fedthorn.data.readers.tables.schema import (
    MAX_CATEGORIES,
    MAX_LENGTH,
    Column,
    Format,
    Kind,
    Schema,
)
from fedthorn.data.scales import Scale
from fedthorn.errors import printable

# A site's columns by their keys.
Claim = Mapping[str, Column]

# How many categories a site may add that most sites lack.
MAX_OWN_CATEGORIES = 2000
_KINDS = {"number": "numbers", "date": "dates", "category": "words", "unused": "ids or free text"}
_FLAG_WORDS = {"no", "yes"}


def claims_in(texts: Sequence[object]) -> list[Claim]:
    """What the sites said, less the categories with which one could blow the model up."""
    claims = [_claim_in(text) for text in texts]
    told = _sites_by_category(claims)
    usual = {pair for pair, sites in told.items() if 2 * sites > sum(map(bool, claims))}
    return [_limit_categories(claim, usual) for claim in claims]


def _sites_by_category(claims: Iterable[Claim]) -> Counter[tuple[str, str]]:
    return Counter((k, value) for own in claims for k in own for value in {*own[k].categories})


def _has_only_own_words(own: Column, told: Mapping[tuple[str, str], int]) -> bool:
    """As when one site writes M and F, and the others male and female."""
    sites = {told[own.key, value] for value in own.categories if value}
    return own.kind == "category" and sites == {1} and not _is_flag(own)


def _is_flag(column: Column) -> bool:
    """Whether it holds only 0 and 1, or only no and yes. Either is read as the other."""
    values = {*column.categories} - {""}
    if column.kind == "category":
        return bool(values) and (values <= _FLAG_WORDS or values <= {"0", "1"})
    return column.kind == "number" and column.whole and (column.centre, column.spread) == (0, 1)


def _flags_as(kind: Kind, told: Sequence[Column]) -> list[Column]:
    """The flags among the columns, as if every site had written them as this kind."""
    has_words = any(own.kind == "category" and _FLAG_WORDS & {*own.categories} for own in told)

    def rewritten(own: Column) -> Column:
        gap = ("",) if "" in own.categories else ()
        if kind == "number":
            return replace(own, kind=kind, categories=gap, centre=0.0, spread=1.0, whole=True)
        values = ("no", "yes") if has_words else ("0", "1")
        return replace(own, kind=kind, categories=(*gap, *values))

    def differs(own: Column) -> bool:
        has_digits = own.kind == "category" and not _FLAG_WORDS & {*own.categories}
        return own.kind != kind or (has_words and has_digits)

    fits = kind in ("number", "category")
    return [rewritten(own) if fits and _is_flag(own) and differs(own) else own for own in told]


def _limit_categories(claim: Claim, usual: set[tuple[str, str]]) -> Claim:
    modest, left = {}, MAX_OWN_CATEGORIES
    for key, column in sorted(claim.items(), key=lambda item: (len(item[1].categories), item[0])):
        shared = [value for value in column.categories if (key, value) in usual]
        own = [value for value in column.categories if (key, value) not in usual][:left]
        modest[key], left = replace(column, categories=(*shared, *own)), left - len(own)
    return dict(sorted(modest.items()))


def _claim_in(text: object) -> Claim:
    """Empty if it is not what an honest site could have said."""
    try:
        columns = TypeAdapter(Schema).validate_json(text).columns if isinstance(text, str) else ()
    except ValidationError:
        return {}
    return {c.key: c for c in columns if _is_sound(c)} if len(columns) <= MAX_COLUMNS else {}


def agreed_schema(claims: Sequence[Claim]) -> Schema:
    """The columns that most sites have, with every site's categories and the middle scale."""
    holders = defaultdict[str, list[Column]](list)
    for claim in claims:
        for key, column in claim.items():
            holders[key].append(column)
    sites = sum(map(bool, claims))
    columns = (_agreed(told) for _, told in sorted(holders.items()) if 2 * len(told) > sites)
    return Schema(tuple(column for column in columns if column))


def widen(schema: Schema, claims: Sequence[Claim]) -> Schema:
    """The server's own columns and scales, with the sites' categories as well."""

    def wide(own: Column) -> Column:
        told = [own, *_told(own.key, claims)]
        categories, formats = _all_categories(own.kind, told), _all_formats(own.kind, told)
        return replace(own, categories=categories, formats=formats)

    return Schema(tuple(map(wide, schema.columns)))


def disagreements(schema: Schema, claims: Mapping[str, Claim]) -> list[str]:
    notes, used = [], {column.key for column in schema.columns}
    told = _sites_by_category(claims.values())
    for site, claim in sorted(claims.items()):
        found = defaultdict[str, list[str]](list)
        for column in schema.columns if claim else ():
            if difference := _difference(column, claim.get(column.key)):
                found[difference].append(column.name)
            elif len(claims) > 1 and _has_only_own_words(claim[column.key], told):
                found["uses only words that no other site does, in"].append(column.name)
        for key, own in claim.items():
            if key not in used and (own.is_scaled or len(own.categories) > 1):
                found[
                    "has columns that most sites lack or fill otherwise, which are left out"
                ].append(own.name)
        notes += [
            f"Site {site} {what}: {printable(', '.join(names), 300)}."
            for what, names in found.items()
        ]
    return notes


def _difference(agreed: Column, own: Column | None) -> str:
    if own is None or own.kind == "empty":
        return "has no values for"
    if _is_flag(own) and (_is_flag(agreed) or {*agreed.categories} >= _FLAG_WORDS):
        return ""
    if own.kind != agreed.kind:
        return f"has {_KINDS[own.kind]} where the run has {_KINDS[agreed.kind]}, in"
    if _scale(own).is_far_from(_scale(agreed)):
        return "is far from the others, as if it measured in another unit, in"
    return ""


def _is_sound(column: Column) -> bool:
    return (
        len(column.categories) <= MAX_CATEGORIES
        and all(len(text) <= MAX_LENGTH for text in (column.name, *column.categories))
        and _scale(column).is_sound
    )


def _scale(column: Column) -> Scale:
    return Scale(column.centre, column.spread)


def _told(key: str, claims: Sequence[Claim]) -> list[Column]:
    return [claim[key] for claim in claims if key in claim]


def _all_categories(kind: Kind, told: Sequence[Column]) -> tuple[str, ...]:
    """Each site's own are limited, and not their sum, so that none can push out another's."""
    fitting = (column for column in _flags_as(kind, told) if kind in (column.kind, "category"))
    return tuple(sorted({key for column in fitting for key in column.categories}))


def _all_formats(kind: Kind, told: Sequence[Column]) -> tuple[Format, ...]:
    """Where sites contradict each other, the model has both formats and so relies on neither."""
    return tuple(
        sorted({form for column in told if column.kind == kind for form in column.formats})
    )


def _agreed_kind(told: Sequence[Column]) -> Kind:
    """What over half of the sites say, or else a kind under which all of them can be read."""
    for columns in (told, _flags_as("number", told)):
        votes = Counter[Kind](column.kind for column in columns if column.kind != "empty")
        for kind, count in votes.items():
            if 2 * count > votes.total():
                return kind
    kinds = [column.kind for column in told if column.kind != "empty"]
    return "category" if 2 * kinds.count("category") >= len(kinds) > 0 else "unused"


def _agreed(told: Sequence[Column]) -> Column | None:
    told = _flags_as(kind := _agreed_kind(told), told)
    name = Counter(sorted(column.name for column in told)).most_common(1)[0][0]
    column = Column(name, kind, _all_categories(kind, told), formats=_all_formats(kind, told))
    if not column.is_scaled:
        return column if kind == "category" and len(column.categories) > 1 else None
    alike = [own for own in told if own.kind == kind]
    centre, spread = Scale.agreed([*map(_scale, alike)])
    whole = 2 * sum(own.whole for own in alike) > len(alike)
    return replace(column, centre=centre, spread=spread, whole=whole)
