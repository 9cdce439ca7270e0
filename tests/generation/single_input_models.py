"""Building models with one input `x` and one output `y`, and generating inputs for them."""

import numpy as np

from nnpkg_run import Session
from nnpkg_run.generation.generator import InputGenerator
from testdata.builders import add_extra_domains, save_onnx_model
from tests.harness import F32

I32 = np.int32
I64 = np.int64
ML_DOMAIN = {"domain": "ai.onnx.ml"}
MS_DOMAIN = {"domain": "com.microsoft"}


def build_model(nodes, dtype, shape, constants=None, output_dtype=F32, opset=21):
    """Save an ONNX model whose input `x` has `dtype` and `shape`, and return its path."""
    path = save_onnx_model("m.onnx", {"x": (dtype, shape)}, {"y": (output_dtype, None)}, nodes, constants, opset=opset)
    return add_extra_domains(path)


def generate_valid_input(path, name=0, **options):
    """Return the generated values of input `name`, after checking that the model's outputs are finite for them."""
    session = Session(path)
    inputs = session.random_inputs(**options)
    assert all(np.isfinite(output).all() for output in session.run(inputs).values())
    return inputs[name]


def generate_valid_samples(path):
    """Return the first input of eight samples, stacked, after checking that all outputs are finite."""
    session = Session(path)
    samples = [session.random_inputs(seed, sample=sample) for seed in (1, 2) for sample in range(4)]
    for inputs in samples:
        assert all(np.isfinite(output).all() for output in session.run(inputs).values())
    return np.array([inputs[0] for inputs in samples])


def create_generator(path):
    return InputGenerator(Session(path).pipeline)


def describe_input(path):
    """Return the description of the first input's distribution, as `inspect` prints it."""
    return create_generator(path).describe_inputs()[0]
