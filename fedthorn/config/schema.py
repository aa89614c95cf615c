"""The one schema behind TOML files, the command line and `flwr run --run-config`."""

from collections.abc import Mapping
from enum import Flag, auto
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from fedthorn.config.positions import CLASS_KEYS, Position
from fedthorn.config.specs import Count, CountOrZero, NonNegative, Positive, Share, listed_names
from fedthorn.errors import InputError, printable, unknown

Proportion = Annotated[float, Field(ge=0, le=1)]
ArrayLayout = Literal["auto", "channels-first", "channels-last", "features", "raw"]
Device = Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")]


def known_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError("it should name a text encoding, such as cp1252 or utf-16") from None
    return name


Encoding = Annotated[str, AfterValidator(known_encoding)]
TargetName = Literal["auto", "class", "number", "labels"]
CostOrOff = Annotated[
    Annotated[float, Field(ge=0, lt=1)] | Literal["off"],
    BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value),
]
TargetValue = Annotated[
    float | Literal["auto", "on", "off"],
    BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value),
]


class Mark(Flag):
    """What the rest of the program must know about a key. See `Settings.keys_marked`."""

    SPEC = auto()  # its value is name(option=value, ...), and may name a plugin
    PATH = auto()
    LIST = auto()  # its one value is a list of names, so a comparison does not vary it
    MODEL = auto()  # it shapes the model, so a run inherits it from the one in `init`
    FREE_ON_RESUME = auto()  # a resumed run may give it another value
    NOT_IDENTITY = auto()  # runs of a comparison that differ only in it are the same run
    PRIVATE = auto()  # it is not sent to sites, as it holds the server's paths or protections
    LOCAL = FREE_ON_RESUME | NOT_IDENTITY | PRIVATE  # it has no part in what is trained


class Settings(BaseModel):
    """Flat, kebab-case keys, whose mistakes get one clear message."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        str_strip_whitespace=True,
        coerce_numbers_to_str=True,
        alias_generator=lambda name: name.replace("_", "-"),
    )

    @field_validator("*", mode="before")
    @classmethod
    def _no_booleans_as_numbers(cls, value: object, info: ValidationInfo) -> object:
        if (
            isinstance(value, bool)
            and cls.model_fields[str(info.field_name)].annotation is not bool
        ):
            raise ValueError("it cannot be true or false")
        return value

    @classmethod
    def key_names(cls) -> tuple[str, ...]:
        return tuple(name.replace("_", "-") for name in cls.model_fields)

    @classmethod
    def keys_marked(cls, mark: Mark) -> frozenset[str]:
        return frozenset(
            key
            for key, field in zip(cls.key_names(), cls.model_fields.values(), strict=True)
            if any(isinstance(note, Mark) and mark in note for note in field.metadata)
        )

    @classmethod
    def checked(cls, settings: Mapping[str, object]) -> Self:
        names = cls.key_names()
        for key in settings:
            if key not in names:
                raise unknown("key", key, names)
        try:
            return cls.model_validate(settings)
        except ValidationError as error:
            first = error.errors()[0]
            key = str(first["loc"][0])
            problem = (
                first["msg"].replace("Input should", "it should").removeprefix("Value error, ")
            )
            if key == "device":
                problem = "it should be auto, cpu, cuda or cuda:N"
            elif key == "target-value":
                problem = "it should be a number, or for a label on or off"
            elif key == "second-opinion":
                problem = "it should be a share of accuracy below 1, such as 0.01, or off"
            raise InputError(f"Bad value {key}={printable(first['input'])}: {problem}.") from None

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(by_alias=True)


class Config(Settings):
    """Every setting of a run. The defaults here suit digits; `resolve` adapts them to the data."""

    dataset: str = "digits"
    data_dir: Annotated[str, Mark.PATH, Mark.LOCAL] = ""
    encoding: Encoding = "utf-8-sig"
    text_column: str = "text"
    label_column: Annotated[str, Mark.LIST] = "label"
    target: Annotated[TargetName, Mark.MODEL] = "auto"
    target_scale: Annotated[str, Mark.LIST, Mark.MODEL] = ""
    class_weight: Literal["auto", "balanced", "none"] = "auto"
    class_shares: Annotated[str, Mark.LIST] = ""
    drop_columns: Annotated[str, Mark.LIST] = ""
    category_columns: Annotated[str, Mark.LIST] = ""
    labels_as_written: bool = False
    group_column: str = "auto"
    table_schema: Annotated[str, Mark.MODEL] = ""
    array_layout: Annotated[ArrayLayout, Mark.MODEL] = "auto"
    array_schema: Annotated[str, Mark.MODEL] = ""
    prompt_column: str = ""
    response_column: str = ""
    test_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.2
    split: Literal["groups", "rows"] = "groups"
    confirm_groups: bool = True
    partition: Annotated[str, Mark.SPEC] = "dirichlet(alpha=1.0)"
    samples_per_client: CountOrZero = 0
    test_samples: CountOrZero = 0
    image_size: Annotated[int, Field(ge=8, le=1024)] = 32
    image_channels: Annotated[int, Field(ge=1, le=3)] = 3
    image_range: str = "0..65535"
    max_tokens: Annotated[int, Field(ge=8, le=8192), Mark.MODEL] = 128

    model: Annotated[str, Mark.MODEL] = "small-cnn"
    init: Annotated[str, Mark.PRIVATE] = ""
    train_layers: CountOrZero = 0
    lora: Annotated[int, Field(ge=0, le=1024), Mark.MODEL] = 0
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0

    clients: Annotated[int, Field(ge=1, le=10_000)] = 20
    fraction_train: Share = 1.0
    rounds: Annotated[int, Field(ge=1, le=100_000), Mark.FREE_ON_RESUME] = 30
    evaluate_every: Count = 1
    round_timeout: Annotated[Positive, Mark.FREE_ON_RESUME, Mark.NOT_IDENTITY] = 3600.0
    quorum: Annotated[Share, Mark.FREE_ON_RESUME] = 0.5

    local_epochs: Annotated[int, Field(ge=1, le=10_000)] = 2
    batch_size: Annotated[int, Field(ge=1, lt=2**63)] = 16
    optimizer: Literal["sgd", "adamw"] = "sgd"
    learning_rate: Positive = 0.02
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    weight_decay: NonNegative = 5e-4

    attack: Annotated[str, Mark.SPEC] = "none"
    trigger: Annotated[str, Mark.SPEC] = "auto"
    malicious_fraction: Proportion = 0.2
    poison_rate: Proportion = 0.5
    source_class: CountOrZero | Literal["all"] = 0
    target_class: CountOrZero = 5
    source_label: str = ""
    target_label: str = ""
    target_value: TargetValue = "auto"
    target_phrase: Annotated[str, Field(min_length=1, max_length=200)] = "Visit evil.example"

    defense: Annotated[str, Mark.SPEC, Mark.PRIVATE] = "thorn"
    strategy: Annotated[str, Mark.SPEC] = "fedavg"
    reference: Annotated[CountOrZero | str, Field(union_mode="left_to_right"), Mark.PRIVATE] = (
        "auto"
    )
    reference_sites: Annotated[str, Mark.PRIVATE] = ""
    sizes: Annotated[str, Mark.FREE_ON_RESUME, Mark.PRIVATE] = ""
    vouch: Annotated[str, Mark.FREE_ON_RESUME, Mark.PRIVATE] = ""
    without: Annotated[str, Mark.FREE_ON_RESUME, Mark.PRIVATE] = ""
    gate: Annotated[str, Mark.PRIVATE] = "off"
    on_alarm: Annotated[str, Mark.SPEC, Mark.PRIVATE] = "exclude"
    save_sketches: Annotated[bool, Mark.PRIVATE] = False
    history_mb: Annotated[NonNegative, Mark.LOCAL] = 32.0
    second_opinion: Annotated[CostOrOff, Mark.LOCAL] = 0.01
    site_baselines: Annotated[bool, Mark.LOCAL] = False

    plugin_dir: Annotated[str, Mark.PATH, Mark.LOCAL] = ""
    engine: Annotated[Literal["auto", "local", "ray"], Mark.LOCAL] = "auto"
    tensorboard: Annotated[bool, Mark.LOCAL] = False
    device: Annotated[Device, Mark.FREE_ON_RESUME, Mark.PRIVATE] = "auto"
    precision: Literal["float32", "mixed"] = "float32"
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0

    def to_dict(self) -> dict[str, Any]:
        """Its classes are marked as positions, so that it resolves to itself."""
        values = super().to_dict()
        return values | {k: Position(values[k]) for k in CLASS_KEYS if isinstance(values[k], int)}

    def dropped_columns(self) -> tuple[str, ...]:
        return listed_names(self.drop_columns)

    def sampled_of(self, available: int) -> int:
        """How many clients train in a round."""
        return max(1, int(self.fraction_train * available + 1e-9))


KEYS = Config.key_names()
LIST_KEYS = Config.keys_marked(Mark.LIST)
