"""Seeded changes to bytes, JSON and tensors. Each returns the changed thing, and says in `notes` what it did."""

import json
import math

import numpy as np

_VALUES = [None, True, False, 0, 1, -1, 2, 3, 7, 33, 1025, 0.5, math.nan, math.inf]
_VALUES += ["", "x", "7", "%d", "..", "(", "x" * 5000]
_VALUES += [[], [None], [-1], [1, 2], [2**63], ["x"], [{}], {}, {"x": None}, {"type": 1}]
_EXTREMES = [10**5, 2**24 + 16, 2**31, 2**63, 10**30, 10**400, 1e-300, 1e300, "\0", "\ud800", [[]]]
_PIECES = [b"\0", b"\xff" * 4, b"\xff\xff\xff\x7f", b"\0" * 4, b"\1", b"\n", b"\r", b'"', b",", b"\xef\xbb\xbf", b"["]
_TYPES = ["bool", "uint8", "int8", "int32", "int64", "uint64", "float16", "float32", "float64"]


def of_bytes(data, rng, notes):
    """Headers are hit most."""
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        at = rng.randrange(min(len(data), rng.choice([16, 64, 300, len(data)])) or 1)
        piece, count = rng.choice(_PIECES), rng.choice([1, 2, 40, 1000])
        changes = {
            "flip": data[:at] + bytes(byte ^ 1 << rng.randrange(8) for byte in data[at : at + 1]) + data[at + 1 :],
            "overwrite": data[:at] + piece + data[at + len(piece) :],
            "insert": data[:at] + piece + data[at:],
            "delete": data[:at] + data[at + count :],
            "repeat": data[: at + count] + data[at:],
            "truncate": data[:at],
        }
        data = changes[name := rng.choice(list(changes))]
        notes.append(f"{name} at {at}")
    return data


def of_json(value, rng, notes):
    """Removes or replaces one member, at any depth. Of a long list or table, only a few members are candidates."""
    places = []

    def collect(parent, way):
        keys = list(parent) if isinstance(parent, dict) else range(len(parent)) if isinstance(parent, list) else []
        for key in rng.sample(keys, 2) if len(keys) > (50 if isinstance(parent, dict) else 4) else keys:
            places.append((parent, key, f"{way}/{key}"))
            collect(parent[key], f"{way}/{key}")

    collect(value := json.loads(json.dumps(value)), "")
    if not places:
        return value
    parent, key, way = rng.choice(places)
    if rng.random() < 0.12:
        del parent[key]
        notes.append(f"{way} removed")
        return value
    sibling, its_key, _ = rng.choice(places)
    values = rng.choices([[sibling[its_key]], _VALUES, _EXTREMES], [1, 3, 4])[0]
    parent[key] = json.loads(json.dumps(rng.choice(values)))
    notes.append(f"{way} = {parent[key]!a:.40}")
    return value


def of_tensors(tensors, rng, notes):
    name = rng.choice(sorted(tensors))
    tensor, others = tensors[name], {key: each for key, each in tensors.items() if key != name}
    axis = rng.randrange(tensor.ndim or 1)
    changes = {
        "removed": lambda: {},
        "renamed": lambda: {name + rng.choice(["0", ".x", "."]): tensor},
        "cast": lambda: {name: tensor.astype(rng.choice(_TYPES))},
        "flattened": lambda: {name: tensor.reshape(-1)},
        "nested": lambda: {name: tensor[None]},
        "made a scalar": lambda: {name: np.zeros((), tensor.dtype)},
        "transposed": lambda: {name: tensor.T},
        "emptied": lambda: {name: np.atleast_1d(tensor).take([], axis)},
        "shortened": lambda: {name: np.delete(np.atleast_1d(tensor), slice(rng.choice([-1, -16]), None), axis)},
        "doubled": lambda: {name: np.concatenate([np.atleast_1d(tensor)] * 2, axis)},
        "filled": lambda: {name: np.full(tensor.shape, rng.choice([-1, 0, 3e38, math.nan])).astype(tensor.dtype)},
    }
    change = rng.choice(list(changes))
    notes.append(f"{name} {change}")
    with np.errstate(all="ignore"):
        return others | {key: np.asarray(each, order="C") for key, each in changes[change]().items()}
