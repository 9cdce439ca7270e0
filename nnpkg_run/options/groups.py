"""The declaration of every option, in groups that the commands share.

Flags, Python keywords and settings files all produce these groups. A function receives only the groups that it needs.
An option that the user did not set is None, False or empty, so that a command can reject options that do not apply.

A sample is one set of values for all inputs of a model. Goldens are stored expected outputs.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ..errors import UsageError
from . import value_types as types
from .fields import HelpSection, OptionGroup, declare_option, declare_switch
from .value_types import InlineValue

DEFAULT_SEED = 1
SELECTED_SAMPLE_COUNT = 8  # the default of --samples in diff and in pack --golden
TEST_TIMEOUT = 60  # seconds for each model in test, and for each attempt in reduce
_MAX_SEED = 2**63 - 1  # the largest int64
_MAX_CONCURRENCY = 1024  # more threads or jobs than this are assumed to be a typing error

type ModelArgument = Path | bytes  # a package or a model file, or the content of a model file
type TensorName = str | int  # a tensor's name or index
type NumbersByTensor = Mapping[TensorName, float]
type TensorMatches = Mapping[
    TensorName, TensorName
]  # from a tensor of the reference model to its match in the target model
type ShapesByIndex = Mapping[int, tuple[int, ...]]
type Engines = tuple[str, ...]
type Shard = tuple[int, int] | None  # (K, N) for the K-th of N shards, counting from 1
type ChannelValues = tuple[float, ...]  # one number for all channels of an image, or one per channel


@dataclass(frozen=True)
class GenerationOptions(OptionGroup):
    help_section = HelpSection.GENERATION
    seed: int | None = declare_option(
        types.INTEGER,
        "random seed for generated inputs and for the model's random operators "
        f"(default: the seed recorded in a loaded dump, otherwise {DEFAULT_SEED})",
        metavar="N",
        minimum=0,
        maximum=_MAX_SEED,
    )
    samples: int | None = declare_option(
        types.INTEGER,
        "number of samples (sets of inputs) to run "
        f"(default: all loaded samples, otherwise 1, or {SELECTED_SAMPLE_COUNT} in diff and pack)",
        metavar="N",
        minimum=1,
    )
    fill: str | None = declare_option(
        types.STRING, "values of generated inputs (default: random)", choices=("random", "zeros", "ones")
    )
    range: Mapping[TensorName, tuple[float, float]] = declare_option(
        types.NAMED_RANGES, "generate the values of input NAME between LO and HI, inclusive", metavar="NAME=LO:HI"
    )
    shape: Mapping[TensorName, tuple[int, ...]] = declare_option(
        types.NAMED_SHAPES,
        "shape of input NAME, if it has dynamic dimensions; images are channels-last unless --layout model is given",
        metavar="NAME=1x8x8x3",
    )
    dim: Mapping[str, int] = declare_option(
        types.NAMED_SIZES, "size of the symbolic dimension NAME, such as batch=4", metavar="NAME=N"
    )

    @property
    def seed_or_default(self) -> int:
        return DEFAULT_SEED if self.seed is None else self.seed


@dataclass(frozen=True)
class InputOptions(OptionGroup):
    help_section = HelpSection.INPUT_FILES
    load: Path | None = declare_option(
        types.PATH,
        "read all inputs from an HDF5, .npz, .bin or image file, an ONNX test_data_set_N directory, "
        "or a directory with one file per sample",
        metavar="PATH",
        flags=["-l", "--load"],
    )
    load_raw: Path | None = declare_option(
        types.PATH,
        "read all inputs from the raw binary files PREFIX.0, PREFIX.1, ...",
        metavar="PREFIX",
        flags=["--load:raw"],
    )
    input: Mapping[TensorName, Path | InlineValue] = declare_option(
        types.NAMED_INPUTS,
        "set input NAME from a tensor file, an image file, a directory with one file per sample, "
        "or a JSON literal such as '[1, 2]'",
        metavar="NAME=VALUE",
        flags=["-i", "--input"],
    )
    mean: ChannelValues | None = declare_option(
        types.CHANNEL_VALUES,
        "normalize image files as (pixel - mean) / std, with pixels in 0..255; one number, or one per channel",
        metavar="M[,M,M]",
    )
    std: ChannelValues | None = declare_option(
        types.CHANNEL_VALUES,
        "divisor for normalizing image files (see --mean); one number, or one per channel",
        metavar="S[,S,S]",
    )
    bgr: bool = declare_switch("order the channels of image files as blue, green, red")
    quantize_input: bool = declare_switch(
        "treat the data for a quantized input as real values, and quantize it with the input's scale and zero point"
    )
    rounding: str | None = declare_option(
        types.STRING,
        "rounding mode for quantizing inputs: ties away from zero, ties to even, or toward zero "
        "(default: away for tflite and circle, even for ONNX)",
        choices=("away", "even", "truncate"),
    )


@dataclass(frozen=True)
class DumpOptions(OptionGroup):
    help_section = HelpSection.OUTPUT_FILES
    dump: Path | None = declare_option(
        types.PATH,
        "write the outputs to FILE, as HDF5 unless its suffix is .npz or .bin",
        metavar="FILE",
        flags=["-d", "--dump"],
        writes=True,
    )
    dump_raw: Path | None = declare_option(
        types.PATH,
        "write the outputs to the raw binary files PREFIX.0, PREFIX.1, ...",
        metavar="PREFIX",
        flags=["--dump:raw"],
        writes=True,
    )
    dump_text: Path | None = declare_option(
        types.PATH,
        "write the outputs to the text files PREFIX.0, PREFIX.1, ...",
        metavar="PREFIX",
        flags=["--dump:text"],
        writes=True,
    )
    dump_layers: Path | None = declare_option(
        types.PATH, "write every intermediate tensor of the main graph to FILE", metavar="FILE", writes=True
    )
    print_outputs: bool = declare_switch("include the output values in the report")
    output_shape: ShapesByIndex | None = declare_option(
        types.INDEXED_SHAPES,
        "shapes to record for the dumped outputs, as output indices and shapes: '[0, [1, 8]]'",
        metavar="JSON",
    )


@dataclass(frozen=True)
class InputDumpOptions(OptionGroup):
    help_section = HelpSection.OUTPUT_FILES
    dump_input: Path | None = declare_option(
        types.PATH,
        "write the inputs to FILE; after a crash or a timeout, write the inputs that caused it",
        metavar="FILE",
        writes=True,
    )
    dump_input_raw: Path | None = declare_option(
        types.PATH,
        "write the inputs to the raw binary files PREFIX.0, PREFIX.1, ...",
        metavar="PREFIX",
        flags=["--dump-input:raw"],
        writes=True,
    )


@dataclass(frozen=True)
class ModelOptions(OptionGroup):
    """Which inputs and outputs a model exposes, and in which layout."""

    help_section = HelpSection.MODEL
    signature: str | None = declare_option(
        types.STRING,
        "tflite signature to use (default: subgraph 0; all signatures in test, diff and pack)",
        metavar="NAME",
    )
    layout: str | None = declare_option(
        types.STRING,
        "layout of ONNX image tensors, and of files that record none: channels-last (NHWC, the default) or model "
        "(as the model declares them); triv and triv2 are the raw file layouts of Samsung's NPUs",
        choices=("channels-last", "model", "triv", "triv2"),
    )

    @property
    def session_layout(self) -> str:
        """The `layout` argument for a Session. The TRIV layouts apply only to raw files."""
        return "model" if self.layout == "model" else "channels-last"

    @property
    def assumed_layout(self) -> str | None:
        """The layout of an image tensor in a file that records none, or None if `--layout` was not given."""
        if not self.layout:
            return None
        return "NCHW" if self.layout == "model" else "NHWC"


@dataclass(frozen=True)
class ConversionOptions(OptionGroup):
    help_section = HelpSection.CONVERSION
    dequantize_output: bool = declare_switch("dequantize quantized outputs to float32")
    force_float: bool = declare_switch("read and write all inputs and outputs as float32, whatever their model types")


@dataclass(frozen=True)
class GoldenOptions(OptionGroup):
    help_section = HelpSection.CHECKS
    expect: Mapping[TensorName, Path] = declare_option(
        types.NAMED_PATHS,
        "compare all outputs with the expected values (goldens) in PATH, or only output NAME with FILE",
        metavar="PATH|NAME=FILE",
    )
    expect_raw: Path | None = declare_option(
        types.PATH,
        "compare the outputs with the expected values in the raw binary files PREFIX.0, PREFIX.1, ...",
        metavar="PREFIX",
        flags=["--expect:raw"],
    )


@dataclass(frozen=True)
class NonfiniteOptions(OptionGroup):
    help_section = HelpSection.CHECKS
    allow_nonfinite: bool = declare_switch("do not fail if an output contains NaN or infinity")


@dataclass(frozen=True)
class ToleranceOptions(OptionGroup):
    help_section = HelpSection.CHECKS
    atol: NumbersByTensor = declare_option(
        types.NAMED_NUMBERS,
        "absolute tolerance for float tensors (default: derived from the magnitude of the expected values)",
        metavar="[NAME=]X",
    )
    rtol: NumbersByTensor = declare_option(
        types.NAMED_NUMBERS, "relative tolerance for float tensors (default: 1e-3)", metavar="[NAME=]X"
    )
    steps: NumbersByTensor = declare_option(
        types.NAMED_NUMBERS,
        "tolerance in quantization steps for quantized tensors and 8- or 16-bit integers; wider integers need NAME=",
        metavar="[NAME=]N",
    )
    min_cosine: NumbersByTensor = declare_option(
        types.NAMED_NUMBERS,
        "require this cosine similarity for each sample, instead of the default elementwise tolerance",
        metavar="[NAME=]X",
    )
    min_snr: NumbersByTensor = declare_option(
        types.NAMED_NUMBERS,
        "require this signal-to-noise ratio in dB for each sample, instead of the default elementwise tolerance",
        metavar="[NAME=]DB",
    )
    min_top1: NumbersByTensor = declare_option(
        types.NAMED_NUMBERS,
        "require the same argmax in this fraction of rows, instead of the default elementwise tolerance",
        metavar="[NAME=]FRACTION",
    )


@dataclass(frozen=True)
class ExecutionOptions(OptionGroup):
    help_section = HelpSection.EXECUTION
    engine: Engines = declare_option(
        types.ENGINES,
        "inference engine: onnxruntime[:unoptimized|:PROVIDER], litert[:builtin|:reference], onert, openvino[:DEVICE], "
        "or 'command:PROGRAM {model} {inputs} {outputs}'; repeat it in diff, reduce or profile to compare two engines",
        metavar="NAME",
    )
    threads: int | None = declare_option(
        types.INTEGER,
        "number of engine threads (default: NUM_THREADS from the environment or the package's config, "
        "otherwise all cores)",
        metavar="N",
        minimum=1,
        maximum=_MAX_CONCURRENCY,
    )
    keep_state: bool = declare_switch("keep the model's variables and random state between samples, without a reset")

    @property
    def single_engine(self) -> str | None:
        """The requested engine, for a command that accepts at most one. Raises UsageError if there are more."""
        if len(self.engine) > 1:
            raise UsageError("--engine is given more than once", "compare two engines with `nnpkg_run diff`")
        return self.engine[0] if self.engine else None


@dataclass(frozen=True)
class TimingOptions(OptionGroup):
    help_section = HelpSection.TIMING
    num_runs: int | None = declare_option(
        types.INTEGER,
        "number of timed runs of each sample (default: 1)",
        metavar="N",
        flags=["-r", "--num-runs"],
        minimum=1,
    )
    warmup_runs: int | None = declare_option(
        types.INTEGER,
        "number of untimed runs before the timed runs",
        metavar="N",
        flags=["-w", "--warmup-runs"],
        minimum=0,
    )
    run_delay: int | None = declare_option(
        types.INTEGER,
        "delay between timed runs, in microseconds",
        metavar="US",
        flags=["-t", "--run-delay"],
        minimum=-1,  # onert_run's value for no delay
    )
    jobs: int | None = declare_option(
        types.INTEGER,
        "number of engine instances to time concurrently",
        metavar="N",
        flags=["-j", "--jobs"],
        minimum=1,
        maximum=_MAX_CONCURRENCY,
    )
    threshold_time: float | None = declare_option(
        types.NUMBER, "fail if any timed run takes longer than MS milliseconds", metavar="MS", minimum=0
    )
    mem_poll: bool = declare_switch(
        "report the peak memory usage of loading, preparing and executing (Linux only)", flags=["-m", "--mem-poll"]
    )
    write_report: bool = declare_switch(
        "write the timings to a CSV file in the working directory, in onert_run's format",
        flags=["-p", "--write-report"],
        writes=True,
    )
    verbose_level: int | None = declare_option(
        types.INTEGER, "1 prints the time of each run, and 2 also implies --verbose; -v N is the same", metavar="N"
    )


@dataclass(frozen=True)
class ResizeOptions(OptionGroup):
    """Input shapes in onert_run's notation. The string "h5" selects the shapes in the loaded file."""

    help_section = HelpSection.ONERT_RUN
    shape_prepare: ShapesByIndex | str | None = declare_option(
        types.INDEXED_SHAPES_OR_H5,
        "resize inputs, even static ones, given input indices and shapes: '[0, [1, 8]]'; "
        "h5 uses the shapes in the --load file",
        metavar="JSON",
    )
    shape_run: ShapesByIndex | str | None = declare_option(
        types.INDEXED_SHAPES_OR_H5, "like --shape-prepare, and takes precedence over it", metavar="JSON"
    )


@dataclass(frozen=True)
class LocalizationOptions(OptionGroup):
    help_section = HelpSection.REPORT
    layers: bool = declare_switch(
        "list every layer with its local error (the error that its operator adds), largest first"
    )
    plot: Path | None = declare_option(
        types.PATH, "plot the errors to a .png or .svg file", metavar="FILE", writes=True
    )


@dataclass(frozen=True)
class PlotOptions(OptionGroup):
    help_section = HelpSection.REPORT
    plot: Path | None = declare_option(
        types.PATH, "plot the operator times to a .png or .svg file", metavar="FILE", writes=True
    )


@dataclass(frozen=True)
class MatchingOptions(OptionGroup):
    help_section = HelpSection.MODEL
    pair: TensorMatches = declare_option(
        types.NAME_PAIRS,
        "match an input or output of A with one of B, overriding the automatic matching",
        metavar="NAME_IN_A=NAME_IN_B",
    )


@dataclass(frozen=True)
class ListingOptions(OptionGroup):
    help_section = HelpSection.REPORT
    operators: bool = declare_switch("also list the operators of the main graph")


@dataclass(frozen=True)
class SuiteOptions(OptionGroup):
    help_section = HelpSection.TEST_SUITE
    jobs: int | None = declare_option(
        types.INTEGER,
        "number of models to test concurrently (default: one per core)",
        metavar="N",
        flags=["-j", "--jobs"],
        minimum=1,
        maximum=_MAX_CONCURRENCY,
    )
    shard: Shard = declare_option(
        types.SHARD, "split the models into N shards, and test only shard K (1 to N)", metavar="K/N"
    )
    junit: Path | None = declare_option(
        types.PATH, "write the results to FILE as JUnit XML", metavar="FILE", writes=True
    )
    update: bool = declare_switch(
        "overwrite the goldens (stored expected outputs) that differ from the actual outputs", writes=True
    )
    require_goldens: bool = declare_switch("fail a model that has no goldens (stored expected outputs)")


@dataclass(frozen=True)
class DestinationOptions(OptionGroup):
    help_section = HelpSection.PACKAGE
    output: Path | None = declare_option(
        types.PATH,
        "package directory or zip file to write (default: a directory named after the model)",
        metavar="DIR|FILE.zip",
        flags=["-o", "--output"],
        writes=True,
    )
    force: bool = declare_switch("replace an existing package at the output path")


@dataclass(frozen=True)
class PackingOptions(OptionGroup):
    help_section = HelpSection.PACKAGE
    golden: bool = declare_switch(
        "run the model, and store its inputs and outputs in metadata/tc/ as goldens for `nnpkg_run test`"
    )
    chain: bool = declare_switch("connect each model's outputs to the next model's inputs, in order")
    config: Path | None = declare_option(types.PATH, "onert configuration file to add to the package", metavar="FILE")


@dataclass(frozen=True)
class SupervisionOptions(OptionGroup):
    """The options that the supervisor process applies around every command."""

    help_section = HelpSection.REPORT
    timeout: float | None = declare_option(
        types.NUMBER,
        "time limit in seconds for the command (default: none); "
        f"in test it applies to each model, and in reduce to each attempt (default: {TEST_TIMEOUT})",
        metavar="S",
        minimum=0.001,
    )
    json: Path | None = declare_option(
        types.PATH, "write the result to FILE as JSON; use - for stdout", metavar="FILE", writes=True
    )
    verbose: bool = declare_switch(
        "log each step to stderr, with the traceback of any error", flags=["-v", "--verbose"]
    )
