"""One view of any array; trees, byte streams and reduction kernels over views; objects made of them."""

from aiocomm._arrays.compression import Compression, LossyCodec, check_compression, codec_for, compression_of
from aiocomm._arrays.describe import view_of
from aiocomm._arrays.device import Place, current_place
from aiocomm._arrays.dtypes import DType, dtype_of
from aiocomm._arrays.kernels import QUIET, Kernel, ReduceOp, check_reduction, kernel_for, reduce_op
from aiocomm._arrays.objects import Encoded, decode_steps, encode_object
from aiocomm._arrays.overlap import check_output, check_outputs, overlaps, same_elements
from aiocomm._arrays.results import finish, new_bytes, new_like, split_rows
from aiocomm._arrays.stream import Bytes, Stream, bytes_of, stream_of
from aiocomm._arrays.tree import Tree, flatten, is_tree
from aiocomm._arrays.view import View, address, by_dtype

__all__ = [
    "QUIET",
    "Bytes",
    "Compression",
    "DType",
    "Encoded",
    "Kernel",
    "LossyCodec",
    "Place",
    "ReduceOp",
    "Stream",
    "Tree",
    "View",
    "address",
    "by_dtype",
    "bytes_of",
    "check_compression",
    "check_output",
    "check_outputs",
    "check_reduction",
    "codec_for",
    "compression_of",
    "current_place",
    "decode_steps",
    "dtype_of",
    "encode_object",
    "finish",
    "flatten",
    "is_tree",
    "kernel_for",
    "new_bytes",
    "new_like",
    "overlaps",
    "reduce_op",
    "same_elements",
    "split_rows",
    "stream_of",
    "view_of",
]
