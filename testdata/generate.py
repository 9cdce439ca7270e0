"""Write the models and packages of this directory: `python -m testdata.generate [OUTPUT_DIRECTORY]`.

Their goldens, the stored inputs and expected outputs, are computed with numpy and so do not depend on any engine.
"""

import sys
from pathlib import Path

import numpy as np

from testdata.builders import (
    FlatModel,
    compute_conv2d,
    compute_softmax,
    save_onnx_model,
    write_onert_hdf5,
    write_package_manifest,
)

F32 = np.float32
UNIT_STRIDES = {"strideW": 1, "strideH": 1}
NO_ACTIVATION = 0  # ActivationFunctionType.NONE
RELU_ACTIVATION = 1  # ActivationFunctionType.RELU

# numpy keeps RandomState's stream fixed across versions. The order of the calls below determines the values.
rng = np.random.RandomState(7)
CONV_FILTERS = F32(rng.normal(0, 0.3, (8, 3, 3, 3)))
CONV_BIAS = F32(rng.normal(0, 0.1, 8))
DENSE_WEIGHTS = F32(rng.normal(0, 0.4, (10, 8)))
DENSE_BIAS = F32(rng.normal(0, 0.1, 10))
IMAGE = F32(rng.uniform(-1, 1, (1, 16, 16, 3)))
FEATURES = np.maximum(compute_conv2d(IMAGE, CONV_FILTERS, CONV_BIAS), 0).mean((1, 2))
SCORES = F32(compute_softmax(FEATURES @ DENSE_WEIGHTS.T + DENSE_BIAS))
CLASSIFIER_EMBEDDING = F32(rng.normal(0, 1, (500, 8)))
CLASSIFIER_HEAD = F32(rng.normal(0, 1, (8, 2)))
DENOISER_FILTERS = [
    F32(rng.normal(0, 0.25, shape)) for shape in ((4, 3, 3, 1), (4, 3, 3, 4), (4, 3, 3, 4), (1, 3, 3, 4))
]


def create_package(directory, *model_names, **manifest_fields):
    """Write a package's manifest, and return the path at which to save its first model."""
    write_package_manifest(directory, list(model_names), **manifest_fields)
    return directory / model_names[0]


def write_goldens(directory, input_array, expected_output):
    (directory / "metadata/tc").mkdir(exist_ok=True)
    write_onert_hdf5(directory / "metadata/tc/input.h5", input_array)
    write_onert_hdf5(directory / "metadata/tc/expected.h5", expected_output)


def save_onnx_convnet(path, with_head=True):
    """Save the convnet as ONNX. Its body computes features from an image, and its head scores from the features."""
    nodes = [
        ("Conv", "image,filters,bias", "conv", {"pads": [1] * 4}),
        ("Relu", "conv", "relu"),
        ("GlobalAveragePool", "relu", "pooled"),
        ("Flatten", "pooled", "features"),
    ]
    constants = {"filters": CONV_FILTERS.transpose(0, 3, 1, 2), "bias": CONV_BIAS}
    if with_head:
        nodes += [("Gemm", "features,dense,dense_bias", "logits", {"transB": 1}), ("Softmax", "logits", "scores")]
        constants |= {"dense": DENSE_WEIGHTS, "dense_bias": DENSE_BIAS}
    outputs = {"scores": (F32, [1, 10])} if with_head else {"features": (F32, [1, 8])}
    save_onnx_model(path, {"image": (F32, [1, 3, 16, 16])}, outputs, nodes, constants)


def save_flat_convnet(path, format, quantized=False, with_body=True, filters=CONV_FILTERS):
    """Save the network of `save_onnx_convnet` as tflite or circle, in uint8 if `quantized` and else in float32."""
    model = FlatModel(format)

    def add_activation(name, shape, scale, zero_point=0, is_input=False):
        add_tensor = model.add_input if is_input else model.add_tensor
        return add_tensor(name, np.uint8, shape, scale, zero_point) if quantized else add_tensor(name, F32, shape)

    def add_weights_and_bias(name, weights, bias, input_scale):
        if not quantized:
            return [model.add_constant(name, weights), model.add_constant(f"{name}_bias", bias)]
        scale = np.abs(weights).max() / 127
        quantized_weights = np.uint8(np.rint(weights / scale) + 128)
        quantized_bias = np.int32(np.rint(bias / scale / input_scale))
        return [
            model.add_constant(name, quantized_weights, scale, 128),
            model.add_constant(f"{name}_bias", quantized_bias, scale * input_scale),
        ]

    if with_body:
        image = add_activation("image", [1, 16, 16, 3], 1 / 128, 128, is_input=True)
        conv_inputs = [image, *add_weights_and_bias("filters", filters, CONV_BIAS, 1 / 128)]
        relu = add_activation("relu", [1, 16, 16, 8], 1 / 64)
        model.add_operator(
            "CONV_2D", conv_inputs, relu, "Conv2D", fusedActivationFunction=RELU_ACTIVATION, **UNIT_STRIDES
        )
        axes = model.add_constant("axes", np.int32([1, 2]))
        features = add_activation("features", [1, 8], 1 / 64)
        model.add_operator("MEAN", [relu, axes], features, "Reducer")
    else:
        features = add_activation("features", [1, 8], 1 / 64, is_input=True)
    dense_inputs = [features, *add_weights_and_bias("dense", DENSE_WEIGHTS, DENSE_BIAS, 1 / 64)]
    logits = add_activation("logits", [1, 10], 1 / 16, 128)
    model.add_operator("FULLY_CONNECTED", dense_inputs, logits, "FullyConnected")
    scores = add_activation("scores", [1, 10], 1 / 256)
    model.add_operator("SOFTMAX", [logits], scores, "Softmax", beta=1.0)
    model.save_model(path, scores)


def save_text_classifier(path):
    nodes = [
        ("Gather", "embedding,ids", "vectors"),
        ("ReduceMean", "vectors,axes", "mean", {"keepdims": 0}),
        ("MatMul", "mean,head", "logits"),
        ("Softmax", "logits", "scores"),
    ]
    constants = {"embedding": CLASSIFIER_EMBEDDING, "axes": np.int64([1]), "head": CLASSIFIER_HEAD}
    save_onnx_model(path, {"ids": (np.int64, ["batch", "length"])}, {"scores": (F32, ["batch", 2])}, nodes, constants)


def save_onnx_denoiser(path):
    """Save four convolutions, of which the third pads its input by reflection and the others with zeros."""
    zero_padding = {"pads": [1] * 4}
    nodes = [
        ("Conv", "image,filters0", "conv0", zero_padding),
        ("Relu", "conv0", "layer0"),
        ("Conv", "layer0,filters1", "conv1", zero_padding),
        ("Relu", "conv1", "layer1"),
        ("Pad", "layer1,margins", "padded", {"mode": "reflect"}),
        ("Conv", "padded,filters2", "conv2", {"pads": [0] * 4}),
        ("Relu", "conv2", "layer2"),
        ("Conv", "layer2,filters3", "clean", zero_padding),
    ]
    constants = {"margins": np.int64([0, 0, 1, 1] * 2)}
    for index, filters in enumerate(DENOISER_FILTERS):
        constants[f"filters{index}"] = filters.transpose(0, 3, 1, 2)
    tensor = (F32, [1, 1, 32, 32])
    save_onnx_model(path, {"image": tensor}, {"clean": tensor}, nodes, constants)


def save_faulty_tflite_denoiser(path):
    """Save an incorrect conversion of the ONNX denoiser, whose third convolution also pads with zeros."""
    model = FlatModel()
    layer_input = model.add_input("image", F32, [1, 32, 32, 1])
    for index, filters in enumerate(DENOISER_FILTERS):
        is_last = index == len(DENOISER_FILTERS) - 1
        channel_count = len(filters)
        conv_inputs = [
            layer_input,
            model.add_constant(f"filters{index}", filters),
            model.add_constant(f"bias{index}", np.zeros(channel_count, F32)),
        ]
        output = model.add_tensor("clean" if is_last else f"layer{index}", F32, [1, 32, 32, channel_count])
        activation = NO_ACTIVATION if is_last else RELU_ACTIVATION
        model.add_operator("CONV_2D", conv_inputs, output, "Conv2D", fusedActivationFunction=activation, **UNIT_STRIDES)
        layer_input = output
    model.save_model(path, output)


def save_chained_package(directory):
    """Save the convnet as a package of two connected models: a float ONNX body and a quantized circle head."""
    body_path = create_package(
        directory,
        "features.onnx",
        "head.circle",
        pkg_inputs=["0:0:0"],
        pkg_outputs=["1:0:0"],
        model_connect=[{"from": "0:0:0", "to": ["1:0:0"]}],
    )
    save_onnx_convnet(body_path, with_head=False)
    save_flat_convnet(directory / "head.circle", "circle", quantized=True, with_body=False)


def main(output_directory):
    save_onnx_convnet(create_package(output_directory / "convnet", "convnet.onnx"))
    save_flat_convnet(create_package(output_directory / "convnet_tflite", "convnet.tflite"), "tflite")
    save_flat_convnet(create_package(output_directory / "convnet_circle", "convnet.circle"), "circle")
    for name in ("convnet", "convnet_tflite", "convnet_circle"):
        write_goldens(output_directory / name, IMAGE, SCORES)
    save_flat_convnet(create_package(output_directory / "convnet_uint8", "convnet.tflite"), "tflite", quantized=True)
    # This simulates a converter bug that swaps the height and width axes of the filters.
    swapped_filters = CONV_FILTERS.transpose(0, 2, 1, 3)
    save_flat_convnet(output_directory / "convnet_uint8_bad.tflite", "tflite", quantized=True, filters=swapped_filters)
    save_chained_package(output_directory / "chained")
    save_text_classifier(create_package(output_directory / "classifier", "classifier.onnx"))
    save_onnx_denoiser(output_directory / "denoiser.onnx")
    save_faulty_tflite_denoiser(output_directory / "denoiser_bad.tflite")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent)
