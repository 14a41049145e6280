"""The tables and keys of an experiment's config, and the rules that their values must keep.

docs/experiments.md says what each key means. `config.py` reads a file into these classes.
"""

import difflib
from collections.abc import Iterable
from typing import Annotated, Literal, Self

import pydantic
from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

FORMAT = 1
COLUMN_KEYS = ("groups", "group_pattern", "ignore", "keep", "categorical")

# The keys that each source of data needs, and the others that it takes.
_NEEDED_SOURCE_KEYS = {"table": ("file", "target"), "teacher": ("sizes",)}
_OPTIONAL_SOURCE_KEYS = {
    "table": (*COLUMN_KEYS, "reading"),
    "teacher": ("dead_inputs",),
    "mnist": ("use_test_set",),
    "cifar10": ("use_test_set",),
}
# The keys that each kind of method takes. It needs the first.
_METHOD_KEYS = {
    "none": (),
    "whiteout": ("sigma2", "lam", "gamma", "mode", "relative", "then"),
    "dropout": ("rate",),
    "gaussian_dropout": ("rate",),
    "dropconnect": ("rate",),
    "shakeout": ("rate", "c", "then"),
    "jitter": ("sigma",),
    "weight_decay": ("decay",),
    "linear": ("penalty",),
}
_UNSEARCHABLE_KEYS = ("mode", "relative", "then")


def _as_list(given: object) -> list[object]:
    return given if isinstance(given, list) else [given]


# A single value may be written without brackets.
Names = Annotated[list[str], BeforeValidator(_as_list)]
Values = Annotated[list[NonNegativeFloat], Field(min_length=1), BeforeValidator(_as_list)]
PositiveValues = Annotated[list[PositiveFloat], Field(min_length=1), BeforeValidator(_as_list)]
MeanAndSd = Annotated[list[float], Field(min_length=2, max_length=2)]


def require_known(names: Iterable[str], known: Iterable[str], what: str) -> None:
    """Refuses the first of `names` that is not `known`, and suggests the nearest one that is."""
    known = list(known)
    for name in names:
        if name in known:
            continue
        message = f"unknown {what} {name!r}."
        if known:
            (nearest,) = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0)
            message += f" Did you mean {nearest!r}? The choices are {known}."
        raise ValueError(message)


class _Section(pydantic.BaseModel, strict=True, allow_inf_nan=False):
    """A table of the config. It refuses unknown keys, and values of the wrong type."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _check_keys(cls, given: object) -> object:
        if isinstance(given, dict):
            require_known(given, cls.model_fields, "key")
        return given


class Reading(_Section):
    """`[data.reading]`: how a user's file is read. These are the fields of `Format`."""

    sheet: str | None = None
    header: bool | None = None
    decimal: Literal[".", ","] | None = None
    skip_rows: NonNegativeInt = 0
    encoding: str = "utf-8-sig"
    missing: Names = []
    transpose: bool = False
    day_first: bool | None = None


class Data(_Section):
    """`[data]`: where the rows come from."""

    source: Literal["table", "teacher", "lsvt", "libras", "mnist", "cifar10"]
    standardize: bool = True
    file: str | None = None
    target: str | None = None
    groups: str | None = None
    group_pattern: str | None = None
    ignore: Names = []
    keep: Names = []
    categorical: Names = []
    reading: Reading = Reading()
    sizes: list[PositiveInt] | None = None
    dead_inputs: NonNegativeInt = 0
    use_test_set: bool = True

    @pydantic.model_validator(mode="after")
    def _check_source(self) -> Self:
        needed = _NEEDED_SOURCE_KEYS.get(self.source, ())
        for key in needed:
            if getattr(self, key) is None:
                raise ValueError(f"the source {self.source!r} needs the key {key!r}.")
        optional = _OPTIONAL_SOURCE_KEYS.get(self.source, ())
        unused = self.model_fields_set - {"source", "standardize", *needed, *optional}
        if unused:
            raise ValueError(f"the source {self.source!r} takes no key {min(unused)!r}.")
        return self


class Network(_Section):
    """`[network]`: the model that every method but the linear one trains."""

    kind: Literal["mlp", "mnist", "cifar10"] = "mlp"
    hidden: list[PositiveInt] = [64]
    activation: Literal["relu", "sigmoid", "tanh"] = "relu"
    init_sd: PositiveFloat | None = None
    noisy_layers: Annotated[list[NonNegativeInt], Field(min_length=1)] = [0]

    @pydantic.model_validator(mode="after")
    def _check_kind(self) -> Self:
        mlp_keys = self.model_fields_set - {"kind"}
        if self.kind != "mlp" and mlp_keys:
            raise ValueError(f"the network {self.kind!r} takes no key {min(mlp_keys)!r}.")
        if max(self.noisy_layers) > len(self.hidden):
            raise ValueError(f"noisy_layers must be among 0 to {len(self.hidden)}.")
        return self


class Training(_Section):
    """`[training]`: the optimizer and the loss."""

    epochs: PositiveInt
    learning_rate: PositiveFloat
    optimizer: Literal["adam", "sgd"] = "adam"
    schedule: Literal["constant", "cosine"] = "constant"
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    batch_size: PositiveInt | None = None
    loss: Literal["cross_entropy", "brier"] = "cross_entropy"


class Splits(_Section):
    """`[splits]`: how the rows are divided into training and test rows."""

    folds: Annotated[int, Field(ge=2)] | None = None
    train_rows: PositiveInt | None = None
    test_rows: PositiveInt | None = None
    stratify: bool = True
    by_group: bool = True
    duplicates: Literal["together", "apart", "drop"] = "together"

    @pydantic.model_validator(mode="after")
    def _check_scheme(self) -> Self:
        cross_validates = self.folds and not self.train_rows and not self.test_rows
        holds_out = self.train_rows and not self.folds
        if not (cross_validates or holds_out):
            raise ValueError("give either folds, or train_rows and perhaps test_rows.")
        return self


class Search(_Section):
    """`[search]`: the inner folds, on which each method chooses among its candidates."""

    folds: Annotated[int, Field(ge=2)] = 4
    folds_run: PositiveInt | None = None
    select: Literal["accuracy", "loss"] = "accuracy"

    @pydantic.model_validator(mode="after")
    def _check_folds(self) -> Self:
        if self.folds_run is not None and self.folds_run > self.folds:
            raise ValueError(f"folds_run cannot exceed the {self.folds} folds.")
        return self


class Method(_Section):
    """`[methods.NAME]`: a regulariser, and the values among which it is tuned."""

    kind: str
    sigma2: Values | None = None
    lam: Literal["sigma2"] | Values | None = None
    gamma: Values | None = None
    mode: Literal["additive", "multiplicative"] | None = None
    relative: bool | None = None
    rate: Values | None = None
    c: Values | None = None
    sigma: Values | None = None
    decay: Values | None = None
    penalty: PositiveValues | None = None
    then: dict[str, Values] | None = None

    @pydantic.model_validator(mode="after")
    def _check_kind(self) -> Self:
        require_known([self.kind], _METHOD_KEYS, "kind")
        keys = _METHOD_KEYS[self.kind]
        require_known(self.model_fields_set - {"kind"}, keys, f"key for {self.kind}")
        if self.then:
            searchable = [key for key in keys if key not in _UNSEARCHABLE_KEYS]
            require_known(self.then, searchable, "key")
        if keys and getattr(self, keys[0]) is None:
            raise ValueError(f"the kind {self.kind!r} needs the key {keys[0]!r}.")
        return self


class Protocol(_Section):
    """The experimental protocol: all that the methods of one setting have in common."""

    data: Data
    network: Network = Network()
    training: Training
    splits: Splits
    search: Search = Search()
    repetitions: PositiveInt = 1
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0


class Setting(Protocol):
    """`[settings.NAME]`: one row of the table of results, with the common keys filled in."""

    methods: dict[str, Method]
    paper: dict[str, MeanAndSd] = {}

    @pydantic.model_validator(mode="after")
    def _check_sections_agree(self) -> Self:
        require_known(self.paper, self.methods, "method in paper")
        if self.data.source == "teacher" and not self.splits.test_rows:
            raise ValueError("a teacher needs splits.train_rows and splits.test_rows.")
        if self.network.kind != "mlp" and self.network.kind != self.data.source:
            raise ValueError(f"the network {self.network.kind!r} needs the data of that name.")
        return self

    @property
    def protocol(self) -> str:
        """Its protocol as JSON, which is equal for settings that differ only in their methods."""
        return self.model_dump_json(include=set(Protocol.model_fields), exclude_defaults=True)


class Experiment(_Section):
    """A whole config at one scale, with each setting spelt out."""

    format: PositiveInt = FORMAT
    title: str = "Experiment"
    metric: Literal["accuracy", "error"] = "accuracy"
    notes: Names = []
    histogram: str | None = None
    only_settings: Annotated[Names, Field(min_length=1)] | None = None
    only_methods: Names | None = None
    settings: Annotated[dict[str, Setting], Field(min_length=1)]

    @pydantic.model_validator(mode="after")
    def _check_names(self) -> Self:
        if self.only_settings:
            require_known(self.only_settings, self.settings, "setting")
        if self.histogram:
            require_known([self.histogram], self.settings, "setting")
        if self.only_methods:
            require_known(self.only_methods, self.methods(), "method")
        return self

    def methods(self) -> dict[str, Method]:
        """Every method that some setting has, by name."""
        methods: dict[str, Method] = {}
        for setting in self.settings.values():
            methods |= setting.methods
        return methods

    def chosen(self) -> dict[str, Setting]:
        """The settings that are to be run, by name."""
        names = self.only_settings or self.settings
        return {name: self.settings[name] for name in names}
