"""Python writes the steps and packed weights that the C kernels read. These tests keep the two sides in agreement.

A step is encoded with a different value in every field, and then read back by the structs in kernels/cpu/chain.h.
"""

import re
import struct
import typing
from types import SimpleNamespace

import numpy as np
import pytest

from genloop.graph.native import attention, chains, packing, steps, unmasked
from genloop.graph.native.matrices import Matrix
from genloop.kv.cache import STRIP
from genloop.runtime import cuda_kernels
from genloop.storage.files import kernel_sources

FORMATS = {"int64_t": "q", "double": "d"}  # both have 8 bytes, so the structs have no padding
Y = 1000  # the result's register


def source(name, kind="cpu"):
    return re.sub(r"//.*", "", (kernel_sources(kind) / name).read_text("utf-8"))


def number(pattern, text):
    """The integer in the pattern's one match."""
    (found,) = re.findall(pattern, text)
    return int(found)


def define(name, text):
    return number(rf"#define {name} \(?(-?\d+)", text)


def enum(prefix, text):
    """The members that start with `prefix`, without it, and their values."""
    (body,) = re.findall(rf"enum {{\s*({prefix}[^}}]*)}}", text)
    assert "=" not in body, "this reads only enums that count from 0"
    names = re.findall(r"\w+", body)
    return {name.removeprefix(prefix): value for value, name in enumerate(names) if name.startswith(prefix)}


def fields(declarations, header):
    """The name and format of each field, in order. Those of a nested struct are named like "norm.gain"."""
    found = []
    for declaration in declarations.split(";")[:-1]:
        c_type, *names = declaration.replace(",", " ").split()
        for name in names:
            if c_type in FORMATS:
                found.append((name, FORMATS[c_type]))
                continue
            (body,) = re.findall(rf"typedef struct {{([^{{}}]*)}} {c_type};", header)
            found += [(f"{name}.{inner}", code) for inner, code in fields(body, header)]
    return found


def read_step(encoded, header):
    """The name of a step's kind, and its other fields by name, as the C code sees them."""
    ((common, union),) = re.findall(r"typedef struct {([^{}]*)union {([^{}]*)};\s*} Step;", header)
    words = number(r"int64_t words\[(\d+)\]", union)
    assert len(encoded) == 8 * (len(fields(common, header)) + words)

    def unpack(layout):
        codes = "<" + "".join(code for _, code in layout)
        return dict(zip((name for name, _ in layout), struct.unpack_from(codes, encoded), strict=True))

    kinds = {value: name for name, value in enum("STEP_", header).items()}
    kind = kinds[unpack(fields(common, header))["kind"]]
    (member,) = re.findall(rf"\w+ {kind.lower()};", union)
    layout = [(name.removeprefix(f"{kind.lower()}."), code) for name, code in fields(common + member, header)]
    assert not any(encoded[8 * len(layout) :]), "Python writes past the end of the struct"
    values = unpack(layout)
    del values["kind"]
    return kind, values


class Offsets:
    """Stands in for `PackedWeights`. A vector's offset is its first element."""

    def __init__(self, **packed):
        self.packed = SimpleNamespace(**packed)

    def add(self, array):
        return int(array[0])

    def add_matrices(self, matrices):
        return self.packed


def norm(gain, shift, epsilon):
    return steps.Norm(np.float32([gain]), None if shift is None else np.float32([shift]), epsilon)


def norm_fields(name, gain=steps.NONE, shift=steps.NONE, epsilon=0.0):
    return {f"{name}.gain": gain, f"{name}.shift": shift, f"{name}.epsilon": epsilon}


def linear(flag):
    """Flags cannot all differ at once, so each case sets one."""
    flags = {name: name == flag for name in ("zero_shifts", "gated", "narrow")}
    matrix = SimpleNamespace(inputs=21, columns=22, bits=23, depth=24)
    step = steps.Linear(
        matrices=(matrix, matrix) if flags["gated"] else (matrix,),
        activation=steps.Activation.RELU,
        slope=1.5,
        norm=norm(31, 32, 3.5),
        narrow=flags["narrow"],
    )
    weights = Offsets(offset=25, bias=26, magnitude=2.5, zero_shifts=flags["zero_shifts"])
    wanted = {"x": 11, "residual": 12, **vars(matrix), **flags, "activation": steps.Activation.RELU}
    wanted |= {"weights": 25, "bias": 26, "magnitude": 2.5, "slope": 1.5, **norm_fields("norm", 31, 32, 3.5)}
    return step, [11, 12], weights, wanted


def bare_linear():
    matrix = SimpleNamespace(inputs=21, columns=22, bits=23, depth=24)
    weights = Offsets(offset=25, bias=None, magnitude=2.5, zero_shifts=False)
    wanted = {"x": 11, "residual": steps.NONE, **vars(matrix), "zero_shifts": 0, "gated": 0, "narrow": 0}
    wanted |= {"activation": 0, "weights": 25, "bias": steps.NONE, "magnitude": 2.5, "slope": 1, **norm_fields("norm")}
    return steps.Linear(matrices=(matrix,)), [11], weights, wanted


def causal_attention():
    settings = {"heads": 21, "kv_heads": 22, "window": 23, "interleaved": True, "scale": 1.5}
    settings |= {"dim": 24, "first_head": 25}
    step = steps.Attention(**settings, q_norm=norm(31, 32, 2.5), k_norm=norm(33, None, 3.5))
    wanted = {"q": 11, "k": 12, "v": 13, "cos": 14, "sin": 15, **settings}
    wanted |= norm_fields("q_norm", 31, 32, 2.5) | norm_fields("k_norm", 33, steps.NONE, 3.5)
    return step, [11, 12, 13, 14, 15], Offsets(), wanted


def unmasked_attention():
    settings = {"heads": 21, "rounded": True, "scale": 1.5}
    return steps.Unmasked(**settings), [11, 12, 13], Offsets(), {"q": 11, "k": 12, "v": 13, **settings}


def rowwise():
    wanted = {"x": 11, "residual": 12, "width": 21, **norm_fields("norm", 31, 32, 1.5)}
    return steps.Rowwise(width=21, norm=norm(31, 32, 1.5)), [11, 12], Offsets(), wanted


# A step, its operands' registers, the packed weights, and the value that each C field must get.
CASES = {
    "linear with zero shifts": linear("zero_shifts"),
    "gated linear": linear("gated"),
    "narrow linear": linear("narrow"),
    "bare linear": bare_linear(),
    "attention": causal_attention(),
    "select": (steps.Select(for_head=True), [11], Offsets(), {"x": 11, "for_head": 1}),
    "tap": (steps.Tap(layer=21), [11], Offsets(), {"x": 11, "layer": 21}),
    "rowwise": rowwise(),
    "unmasked": unmasked_attention(),
}


def check(case, header):
    step, operands, weights, wanted = case
    kind, values = read_step(step.encode(Y, operands, weights), header)
    assert kind == type(step).__name__.upper()
    assert values == {"y": Y, **wanted}


@pytest.mark.parametrize("name", CASES)
def test_c_reads_each_field_where_python_wrote_it(name):
    check(CASES[name], source("chain.h"))


@pytest.mark.parametrize(
    ("name", "right", "swapped"),
    [
        ("gated linear", "zero_shifts, gated", "gated, zero_shifts"),
        ("bare linear", "magnitude, slope", "slope, magnitude"),
        ("attention", "q_norm, k_norm", "k_norm, q_norm"),
        ("rowwise", "gain, shift", "shift, gain"),
        ("select", "STEP_SELECT, STEP_ROWWISE", "STEP_ROWWISE, STEP_SELECT"),
    ],
)
def test_two_swapped_fields_are_noticed(name, right, swapped):
    header = source("chain.h")
    assert right in header
    with pytest.raises(AssertionError):
        check(CASES[name], header.replace(right, swapped))


def test_both_sides_have_the_same_kinds_and_each_has_a_case():
    kinds = set(typing.get_args(steps.Step))
    assert {kind.__name__.upper() for kind in kinds} == enum("STEP_", source("chain.h")).keys() - {"KINDS"}
    assert {type(step) for step, *_ in CASES.values()} == kinds


def test_the_constants_in_a_step():
    assert define("NONE", source("chain.h")) == steps.NONE
    activations = {activation.name: activation.value for activation in steps.Activation}
    assert enum("ACTIVATION_", source("activation.h")) == activations


def test_the_constants_of_the_packed_weights():
    (planes,) = re.findall(
        r"planes\(Format f\) { return code_pairs\(f\) < (\d+) \? code_pairs\(f\) : \1;", source("tile.h")
    )
    assert int(planes) == packing._PLANES
    assert define("BLOCK_DEPTH", source("quantize.h")) == Matrix(inputs=256, bits=4, block_size=256, parts=()).depth


def test_the_rewrites_keep_within_the_limits_of_the_kernels():
    assert define("MAX_HEAD_DIM", source("attention.h")) == attention._MAX_HEAD_DIM
    assert define("MAX_UNMASKED_DIM", source("unmasked.h")) == unmasked._MAX_HEAD_DIM
    assert number(r"s->heads <= (\d+) && is_flag\(s->rounded\)", source("bind.c")) == unmasked._MAX_HEADS
    assert number(r"MAX_REGISTERS = (\d+)", source("operator.c")) > chains._MAX_OPERANDS


def test_the_cache_grows_by_whole_strips_of_keys():
    assert define("STRIP", source("attention.h")) == STRIP


def test_the_constants_of_the_cuda_kernels():
    header = source("block.cuh", "cuda")
    for name in ("THREADS", "NO_TOKEN_LEFT", "NAN_LOGIT"):
        assert define(name, header) == getattr(cuda_kernels, name)
