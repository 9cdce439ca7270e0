"""The commands, each with its options and the text that `--help` shows for it."""

from typing import NamedTuple

from ..options.commands import (
    DiffOptions,
    InspectOptions,
    Options,
    PackOptions,
    ProfileOptions,
    ReduceOptions,
    RunOptions,
    TestOptions,
)


class Command(NamedTuple):
    options_type: type[Options]
    metavar: str  # the metavariables of its positional arguments
    arguments_help: str  # the help text of those arguments
    summary: str


COMMANDS = {
    "run": Command(
        options_type=RunOptions,
        metavar="MODEL",
        arguments_help="a package directory, a zipped package or a model file",
        summary="Run a model on generated or replayed inputs; dump, check and time it.",
    ),
    "inspect": Command(
        options_type=InspectOptions,
        metavar="PATH",
        arguments_help="a model, a package or a tensor file",
        summary="List the tensors of a model or a dump.",
    ),
    "diff": Command(
        options_type=DiffOptions,
        metavar="A [B]",
        arguments_help="the reference, then what to compare with it",
        summary="Compare two dumps, two models, or one model on two engines.",
    ),
    "test": Command(
        options_type=TestOptions,
        metavar="PATH...",
        arguments_help="directories, packages or model files",
        summary="Smoke-test every model below each PATH, and check those that have goldens.",
    ),
    "pack": Command(
        options_type=PackOptions,
        metavar="MODEL...",
        arguments_help="model files, or one package",
        summary="Make an nnpackage, with goldens if --golden.",
    ),
    "reduce": Command(
        options_type=ReduceOptions,
        metavar="MODEL",
        arguments_help="a model that fails, or on which two engines disagree",
        summary="Write the smallest subgraph of a model that still fails, as a package with its inputs.",
    ),
    "profile": Command(
        options_type=ProfileOptions,
        metavar="A [B]",
        arguments_help="a model, and optionally a second one to compare with it",
        summary="Time each operator of a model; or two models, or two engines, side by side.",
    ),
}
