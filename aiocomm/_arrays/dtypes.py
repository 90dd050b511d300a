"""Element types, under the same names for every array library."""

from __future__ import annotations

import importlib
import weakref
from typing import Any, Literal, TypeAlias

import msgspec
import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Category: TypeAlias = Literal["bool", "int", "uint", "float", "complex", "opaque"]


class DType(msgspec.Struct, eq=False, weakref=True):
    """An element type. There is one object for each name. "opaque" types move but do not reduce."""

    name: str
    itemsize: int
    category: Category
    #: How NumPy holds the elements, in native byte order: unsigned integers for types that it lacks.
    storage: np.dtype[Any]
    #: Whether NumPy lacks the type, so that `storage` only holds its bits.
    foreign: bool = False

    def __repr__(self) -> str:
        return self.name


_CATEGORIES: dict[str, Category] = {"b": "bool", "i": "int", "u": "uint", "f": "float", "c": "complex"}
_NUMBERS = {
    storage.name: DType(storage.name, storage.itemsize, _CATEGORIES[storage.kind], storage)
    for storage in map(np.dtype, "?bhiqBHIQefdgFDG")
}
BFLOAT16 = _NUMBERS["bfloat16"] = DType("bfloat16", 2, "float", np.dtype(np.uint16), foreign=True)
FLOAT16 = _NUMBERS["float16"]
UINT8 = _NUMBERS["uint8"]

#: NumPy's own numbers in native byte order, for a single look-up on the hot path.
NATIVE = {dtype.storage: dtype for dtype in _NUMBERS.values() if not dtype.foreign}

# Weak, because strings and records have any number of types, and peers can name them.
_opaque: weakref.WeakValueDictionary[str, DType] = weakref.WeakValueDictionary()


def dtype_named(name: str, itemsize: int) -> DType:
    """The type that torch, DLPack or ml_dtypes calls `name`."""
    return _NUMBERS.get(name) or _opaque.setdefault(
        name, DType(name, itemsize, "opaque", np.dtype(f"u{itemsize}"), foreign=True)
    )


def dtype_of(dtype: np.dtype[Any]) -> DType:
    """The type of a NumPy dtype in any byte order."""
    if known := NATIVE.get(dtype):
        return known
    if dtype.hasobject:
        raise TypeError(
            f"an array of dtype {dtype} holds references, not values: convert it with astype(), "
            "or use an object operation such as broadcast_object with allow_pickle=True"
        )
    if dtype.type.__module__ == "ml_dtypes":
        return dtype_named(dtype.name, dtype.itemsize)
    native = dtype.newbyteorder("=")
    name = str(native)
    return NATIVE.get(native) or _opaque.setdefault(name, DType(name, native.itemsize, "opaque", native))


def extension_dtype(name: str) -> np.dtype[Any]:
    """NumPy's dtype for a type that it lacks, such as bfloat16."""
    try:
        scalar: type[np.generic] = getattr(importlib.import_module("ml_dtypes"), name)
        return np.dtype(scalar)
    except (ImportError, AttributeError):
        raise TypeError(f"NumPy arrays of {name!r} need ml_dtypes: pip install -U ml_dtypes") from None


def numpy_dtype(dtype: DType) -> np.dtype[Any]:
    """The dtype that a user's NumPy array of this type has."""
    return extension_dtype(dtype.name) if dtype.foreign else dtype.storage
