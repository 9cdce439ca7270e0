"""The options class of each command, which lists the option groups that the command takes."""

from collections.abc import Iterator, Mapping
from dataclasses import Field, dataclass, field, fields
from typing import Any, ClassVar, Self, cast

from .fields import OptionGroup
from .groups import (
    ConversionOptions,
    DestinationOptions,
    DumpOptions,
    ExecutionOptions,
    GenerationOptions,
    GoldenOptions,
    InputDumpOptions,
    InputOptions,
    ListingOptions,
    LocalizationOptions,
    MatchingOptions,
    ModelArgument,
    ModelOptions,
    NonfiniteOptions,
    PackingOptions,
    PlotOptions,
    ResizeOptions,
    SuiteOptions,
    SupervisionOptions,
    TimingOptions,
    ToleranceOptions,
)


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options of a command: its positional arguments (`paths`), and an attribute for each option group."""

    command: ClassVar[str]
    paths: tuple[ModelArgument, ...]
    model: ModelOptions = field(default_factory=ModelOptions)
    supervision: SupervisionOptions = field(default_factory=SupervisionOptions)

    @classmethod
    def get_group_types(cls) -> dict[str, type[OptionGroup]]:
        """Return the class of each option group, by the name of the attribute that holds the group."""
        return {
            group_field.name: cast(type[OptionGroup], group_field.type)
            for group_field in fields(cls)
            if group_field.name != "paths"
        }

    @classmethod
    def get_fields(cls) -> dict[str, Field[Any]]:
        """Return the field of each of the command's options, by keyword."""
        return {
            option_field.name: option_field
            for group_type in cls.get_group_types().values()
            for option_field in fields(group_type)
        }

    @classmethod
    def from_values(cls, paths: tuple[ModelArgument, ...], values: Mapping[str, Any]) -> Self:
        """Return options with the converted `values`, by keyword. Keywords that the command lacks are ignored."""
        groups: dict[str, Any] = {}
        for group_name, group_type in cls.get_group_types().items():
            keywords = [option_field.name for option_field in fields(group_type)]
            groups[group_name] = group_type(**{keyword: values[keyword] for keyword in keywords if keyword in values})
        return cls(paths=paths, **groups)

    def get_value(self, keyword: str) -> Any:
        """Return the value of an option, or None if it is at its default or the command does not take it."""
        for option_field, value in self.iter_non_default():
            if option_field.name == keyword:
                return value
        return None

    def iter_non_default(self) -> Iterator[tuple[Field[Any], Any]]:
        """Yield (field, value) for each option whose value differs from its default."""
        for group_name in self.get_group_types():
            yield from getattr(self, group_name).iter_non_default()


@dataclass(frozen=True, kw_only=True)
class InferenceOptions(Options):
    """The options shared by the commands that run a model and check its outputs."""

    generation: GenerationOptions = field(default_factory=GenerationOptions)
    execution: ExecutionOptions = field(default_factory=ExecutionOptions)
    nonfinite: NonfiniteOptions = field(default_factory=NonfiniteOptions)


@dataclass(frozen=True, kw_only=True)
class RunOptions(InferenceOptions):
    command = "run"
    inputs: InputOptions = field(default_factory=InputOptions)
    dumps: DumpOptions = field(default_factory=DumpOptions)
    input_dumps: InputDumpOptions = field(default_factory=InputDumpOptions)
    conversion: ConversionOptions = field(default_factory=ConversionOptions)
    goldens: GoldenOptions = field(default_factory=GoldenOptions)
    tolerances: ToleranceOptions = field(default_factory=ToleranceOptions)
    timing: TimingOptions = field(default_factory=TimingOptions)
    resize: ResizeOptions = field(default_factory=ResizeOptions)


@dataclass(frozen=True, kw_only=True)
class InspectOptions(Options):
    command = "inspect"
    listing: ListingOptions = field(default_factory=ListingOptions)


@dataclass(frozen=True, kw_only=True)
class DiffOptions(InferenceOptions):
    command = "diff"
    inputs: InputOptions = field(default_factory=InputOptions)
    tolerances: ToleranceOptions = field(default_factory=ToleranceOptions)
    localization: LocalizationOptions = field(default_factory=LocalizationOptions)
    matching: MatchingOptions = field(default_factory=MatchingOptions)
    input_dumps: InputDumpOptions = field(default_factory=InputDumpOptions)


@dataclass(frozen=True, kw_only=True)
class TestOptions(InferenceOptions):
    command = "test"
    tolerances: ToleranceOptions = field(default_factory=ToleranceOptions)
    suite: SuiteOptions = field(default_factory=SuiteOptions)


@dataclass(frozen=True, kw_only=True)
class PackOptions(InferenceOptions):
    command = "pack"
    inputs: InputOptions = field(default_factory=InputOptions)
    goldens: GoldenOptions = field(default_factory=GoldenOptions)
    tolerances: ToleranceOptions = field(default_factory=ToleranceOptions)
    destination: DestinationOptions = field(default_factory=DestinationOptions)
    packing: PackingOptions = field(default_factory=PackingOptions)


@dataclass(frozen=True, kw_only=True)
class ReduceOptions(InferenceOptions):
    command = "reduce"
    inputs: InputOptions = field(default_factory=InputOptions)
    tolerances: ToleranceOptions = field(default_factory=ToleranceOptions)
    destination: DestinationOptions = field(default_factory=DestinationOptions)


@dataclass(frozen=True, kw_only=True)
class ProfileOptions(Options):
    command = "profile"
    generation: GenerationOptions = field(default_factory=GenerationOptions)
    inputs: InputOptions = field(default_factory=InputOptions)
    execution: ExecutionOptions = field(default_factory=ExecutionOptions)
    plotting: PlotOptions = field(default_factory=PlotOptions)
