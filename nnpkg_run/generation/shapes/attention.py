"""Shape rules for ONNX's Attention and for onnxruntime's attention operators (domain com.microsoft).

These operators append the keys and values of the new tokens to a key-value (KV) cache of shape
[batch, heads, length, head size]. The cache is called "past" as an input and "present" as an output. The total length
is the past length plus the new length, and an attention mask spans the total length.

A size is an int, an array with one entry per candidate assignment of the dynamic dimensions, or NaN if unknown; see
`inference_context`.
"""

import numpy as np

from .inference_context import CandidateShape, InferenceContext, Size, UnknownShapeError


def _infer_kv_cache(
    context: InferenceContext,
    *,
    past_key_operand: int,
    batch_size: Size,
    head_count: Size,
    new_length: Size,
    head_size: Size,
) -> tuple[Size, CandidateShape]:
    """Return the total length and the shape of the present cache. The past values follow `past_key_operand`."""
    total_length = new_length
    if context.has_operand(past_key_operand):
        past_key_shape = context.get_shape(past_key_operand)
        past_value_shape = context.get_shape(past_key_operand + 1)
        past_length = past_key_shape[2]
        total_length = past_length + new_length
        if context.node.qualified_op == "Attention":  # ONNX allows the values a different head size from the keys
            past_value_shape = past_value_shape[:3]
        for expected_size, key_size in zip([batch_size, head_count, past_length, head_size], past_key_shape):
            context.require_equal(expected_size, key_size)
        for key_size, value_size in zip(past_key_shape, past_value_shape):
            context.require_equal(key_size, value_size)
    return total_length, [batch_size, head_count, total_length, head_size]


def _check_mask(context: InferenceContext, mask_operand: int, batch_size: Size, total_length: Size) -> None:
    """Require that the optional mask holds a length per sequence (rank 1), or a value per position (higher ranks)."""
    if context.has_operand(mask_operand):
        mask_shape = context.get_shape(mask_operand)
        context.broadcast_shapes([mask_shape[:1], [batch_size]])
        if len(mask_shape) > 1:
            context.require_equal(mask_shape[-1], total_length)


def infer_onnx_attention(context: InferenceContext) -> tuple[CandidateShape, ...]:
    """Query, key and value are [batch, heads, length, head size], or [batch, length, heads * head size]."""
    query_shape, key_shape, value_shape = map(context.get_shape, range(3))
    if len(key_shape) == 4:
        kv_head_count = key_shape[1]
        head_size = key_shape[3]
    else:
        kv_head_count = context.get_int_attribute("kv_num_heads")
        head_size = context.require_divisible(key_shape[2], kv_head_count)
    total_length, present_shape = _infer_kv_cache(
        context,
        past_key_operand=4,
        batch_size=context.require_equal(query_shape[0], key_shape[0]),
        head_count=kv_head_count,
        new_length=context.require_equal(key_shape[-2], value_shape[-2]),
        head_size=head_size,
    )
    if context.has_operand(3):  # attn_mask
        context.broadcast_shapes([context.get_shape(3)[-2:], [query_shape[-2], total_length]])
    if len(value_shape) == 4:
        output_size = value_shape[-1]
    else:
        output_size = value_shape[-1] // kv_head_count * context.get_int_attribute("q_num_heads")
    return [*query_shape[:-1], output_size], present_shape


def infer_microsoft_attention(context: InferenceContext) -> CandidateShape:
    """Operand 1 packs the query, key and value weights, and operand 4 stacks the past keys and values."""
    batch_size, new_length, _ = context.get_shape(0)
    total_length = new_length + context.get_shape(4)[3] if context.has_operand(4) else new_length
    _check_mask(context, 3, batch_size, total_length)
    packed_hidden_size = context.get_shape(1)[1]
    qkv_hidden_sizes = context.get_ints_attribute("qkv_hidden_sizes", [])
    value_hidden_size = qkv_hidden_sizes[-1] if qkv_hidden_sizes else packed_hidden_size // 3
    return [batch_size, new_length, value_hidden_size]


def infer_multi_head_attention(context: InferenceContext) -> tuple[CandidateShape, ...]:
    query_shape, key_shape, value_shape = map(context.get_shape, range(3))
    if len(query_shape) != 3:
        raise UnknownShapeError("a query that is packed with the key and the value is not supported")
    head_count = context.get_int_attribute("num_heads")
    batch_size = context.require_equal(query_shape[0], key_shape[0])
    total_length, present_shape = _infer_kv_cache(
        context,
        past_key_operand=6,
        batch_size=batch_size,
        head_count=head_count,
        new_length=context.require_equal(key_shape[-2], value_shape[-2]),
        head_size=context.require_divisible(query_shape[2], head_count),
    )
    _check_mask(context, 4, batch_size, total_length)
    if context.has_operand(5):  # attention_bias
        bias_shape = context.get_shape(5)
        context.require_equal(bias_shape[2], query_shape[1])
        context.require_equal(bias_shape[3], total_length)
    return query_shape, present_shape, present_shape


def infer_group_query_attention(context: InferenceContext) -> tuple[CandidateShape, ...]:
    batch_size, new_length, hidden_size = context.get_shape(0)
    query_head_count = context.get_int_attribute("num_heads")
    kv_head_count = context.get_int_attribute("kv_num_heads")
    # Without a key operand, the query operand packs the query, the key and the value.
    packed_head_count = query_head_count if context.has_operand(1) else query_head_count + 2 * kv_head_count
    head_size = context.require_divisible(hidden_size, packed_head_count)
    for operand in filter(context.has_operand, (1, 2)):  # key and value
        context.require_equal(context.get_shape(operand)[1], new_length)
    total_length, present_shape = _infer_kv_cache(
        context,
        past_key_operand=3,
        batch_size=batch_size,
        head_count=kv_head_count,
        new_length=new_length,
        head_size=head_size,
    )
    context.require_equal(context.get_shape(5)[0], batch_size)  # seqlens_k
    context.require_equal(context.get_sizes(6)[0], total_length)  # total_sequence_length
    if context.has_operand(7):  # cos_cache, with a row per position
        context.require_at_least(context.get_shape(7)[0], total_length)
    # onnxruntime accepts several new tokens after a non-empty past only for a batch of 1.
    is_unsupported = (batch_size > 1) & (new_length > 1) & (total_length > new_length)
    context.add_violation(np.where(is_unsupported, 1, 0))
    return [batch_size, new_length, query_head_count * head_size], present_shape, present_shape


def infer_rotary_embedding(context: InferenceContext) -> CandidateShape:
    shape = context.get_shape(0)
    position_ids_shape = context.get_shape(1)
    if len(position_ids_shape) == 2:  # [batch, length]; otherwise it is a single offset
        context.require_equal(position_ids_shape[0], shape[0])
        context.require_equal(position_ids_shape[1], shape[-2])
    return shape
