"""Every threshold of fault localization, each with its reason.

A layer is an intermediate tensor. A match is a pair of layers, one of each model, that should hold the same values.
A layer's local error is its RMS difference from what the other model computes from the same operands.
"""

# The bound on a local error (local_errors.py).

# Fractions of the RMS of a layer's values. float32 kernels that sum in another order, or approximate a function,
# stay below the first. A float16 value is rounded by up to 0.05%, and a kernel rounds several times.
FLOAT32_RELATIVE_ERROR = 1e-3
FLOAT16_RELATIVE_ERROR = 5e-3
# 16-bit quantized kernels interpolate nonlinear functions in a lookup table, which is off by many steps.
LOOKUP_TABLE_RELATIVE_ERROR = 5e-3
# In quantization steps. Rounding to nearest has an RMS error of 0.29 and truncation of 0.58, so both are accepted.
# A result that is off by one step everywhere is not.
KERNEL_ERROR_STEPS = 0.7
# Two models may start from layers that are a few operators apart, such as a scale and a shift. Each of those rounds.
SKIPPED_ROUNDING_COUNT = 2
# If an unmatched layer clips a fraction p of its values, this many times p of the next results are ignored, because
# an operator can spread one clipped value over several results. The cap leaves enough results to show a fault.
IGNORED_RESULTS_PER_CLIPPED_VALUE = 2
MAX_IGNORED_FRACTION = 0.5

# Mask values: the huge constants of attention masks and padding, which would dominate any RMS.

# In a float layer. Masks are close to the float32 limit, and no activation is.
MIN_FLOAT_MASK_MAGNITUDE = 1e30
# In a quantized layer, as a multiple of its range. A calibration error is smaller; a mask is meant to be clipped.
MIN_MASK_TO_RANGE_RATIO = 256
# Converters to float16 replace the lowest float32 with this, so all values at or below it mean the same.
FLOAT16_MASK_VALUE = -1e4
# Two mask values within this relative tolerance are the same constant, rounded differently.
MASK_RTOL = 1e-3
# In the distance between layers. It is lower, to cover the customary -1e9: dropping a value there hides no fault.
MIN_PROBE_MASK_MAGNITUDE = 1e8

# The predicted quantization noise (noise_model.py).

# A multiple of the predicted standard deviation. The prediction takes rounding errors to be uniform and independent
# of the operands, which holds only roughly.
NOISE_MARGIN = 1.6
# Added to NOISE_MARGIN for weights, divided by the square root of the channel count. Weights are rounded once, so a
# channel has the same error on similar inputs, and only many channels average out to the prediction.
SINGLE_CHANNEL_NOISE_MARGIN = 4.0
# Recurrent and attention operators round many internal results that the graph does not show.
INTERNAL_ROUNDING_COUNT = 16
# An 8-bit constant with more elements is taken for quantized weights, even if the graph does not show its scale.
# Smaller ones are zero points, indices and the like.
MAX_NON_WEIGHT_ELEMENTS = 64
# About this many weights estimate a tensor's mean square well, without converting all of it to float64.
WEIGHT_SAMPLE_SIZE = 1 << 16

# Matching layers (matching.py, layer_distance.py). A distance runs from 0 for equal layers to 1.

# Values compared per sample: enough for a distance that is accurate to a few percent, at a cost independent of size.
PROBE_SIZE = 512
# Below this, two layers differ by float rounding only, so no better match can exist.
IDENTICAL_DISTANCE = 1e-4
# Below this, the values alone prove a match, wherever the two layers are in their graphs.
CLOSE_DISTANCE = 0.01
# Below this, two layers are correlated (unrelated ones are at about 0.7), which suffices if their positions agree.
SIMILAR_DISTANCE = 0.35
# Above this, differences in distance are chance, so candidates are ordered by their position instead.
UNRELATED_DISTANCE = 0.55
# For a quantized layer, the weight of the distance without clipping. It is small, because a narrow range must not
# prevent a match, and not zero, because clipping alone makes a Relu's operand equal to its result.
UNCLIPPED_DISTANCE_WEIGHT = 0.1
# Noise can hide a bias, so a candidate with the right position and the same fusable successors wins over another
# that is up to twice as close.
STRUCTURAL_MATCH_DISCOUNT = 0.5
# Candidates examined for one layer. The limit keeps the search linear in the size of the graph. It grows with each
# consecutive unmatched layer, because the other model may have as many of its own.
MIN_CANDIDATE_COUNT = 32
CANDIDATES_PER_UNMATCHED_LAYER = 2
MAX_CANDIDATE_COUNT = 256
# Consecutive matched layers that the search passes through: a converter may have folded them into the next weights.
MAX_SKIPPED_MATCHES = 4
# Successors tried in place of a layer. A fused operator, such as a normalization or GELU, replaces about this many.
MAX_COMPARED_SUCCESSORS = 10
# A successor takes a layer's candidate if its distance is below this fraction of the layer's; a tie is noise.
SUCCESSOR_DISTANCE_RATIO = 0.9
# The same for a successor of the candidate. Two later layers are often a little closer, so this needs more.
FUSABLE_SUCCESSOR_DISTANCE_RATIO = 0.3
# Errors do not shrink this many times from one layer to the next, so a match that implies it is wrong.
MAX_DISTANCE_SHRINK_RATIO = 30

# Correcting matches (match_refinement.py).

# Repetitions of a pass. Each costs a run of the model and gets past one more fault, and models have few.
MAX_REFINEMENT_ROUNDS = 3
# A match whose local error is below this fraction of its bound is not in doubt: a wrong match is never that exact.
CERTAIN_ERROR_TO_BOUND_RATIO = 0.05
# A layer whose cumulative SNR is this much above its predecessor's is matched correctly, and the predecessor is not.
MIN_SNR_RECOVERY_DB = 6

# Choosing the culprit (localizer.py, results.py, fusion.py).

# A longer list of operators no longer tells the user where to look.
MAX_CULPRIT_OPERATORS = 8
# A float layer within its bound is named only if its local SNR is this far below all others and below that of
# float32 itself after a few operations, or if its error is at least this fraction of the bound.
MIN_OUTLIER_GAP_DB = 20
FLOAT32_SNR_DB = 130
NOTICEABLE_ERROR_TO_BOUND_RATIO = 0.2
# A bound below this many quantization steps is left out of the reason: the models are expected to agree exactly.
MIN_REPORTED_BOUND_STEPS = 0.1
# A range that fits less than this many times worse than a typical layer's may only have been calibrated on other data.
MIN_RANGE_MISMATCH = 5
# A fused run must differ from the unfused one by about as much as the two models differ, or it explains nothing.
# Two roundings of one network are 3 dB further from each other than each is from the exact result.
FUSION_SNR_MARGIN_DB = 4

# Matching the layers of two dumps, which have no graphs (dumped_layers.py).

# Values compared per tensor. It is above PROBE_SIZE, because there is one sample and only the values can decide.
DUMP_PROBE_SIZE = 2048
# Tensors of the same shape, nearest in order, that a tensor is compared with. It keeps the search linear.
MAX_DUMP_CANDIDATE_COUNT = 256
# Of |a - b| / (|a| + |b|). Unrelated tensors are at about 0.7.
MAX_DUMP_DISTANCE = 0.5
# If names match less than this fraction of the shorter dump, a converter has renamed the tensors.
MIN_NAME_MATCH_FRACTION = 0.5
