"""Usage: c_api.py LIBRARY EXPORT < CALLS

Runs an export through TensorFlow's C API, whose loader TF Serving uses too.
CALLS is a JSON list of [input, output, shape, values]. The values are floats, or files in Base64.
It prints each output, or the code of its error. It imports neither TensorFlow nor this package.
"""

import base64
import ctypes
import json
import sys
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p

TF_FLOAT, TF_STRING, STRING_BYTES = 1, 7, 24


class Output(ctypes.Structure):
    _fields_ = (("operation", c_void_p), ("index", c_int))


library, export = sys.argv[1:]
tf = ctypes.CDLL(library)


def call(name, *args, returns=c_void_p):
    function = getattr(tf, name)
    function.restype = returns
    result = function(*args)
    return c_void_p(result) if returns is c_void_p else result


def end(name):
    operation, index = name.split(":")
    return Output(call("TF_GraphOperationByName", graph, operation.encode()), int(index))


def tensor_of(shape, values):
    files = isinstance(values[0], str)
    kind, width = (TF_STRING, STRING_BYTES) if files else (TF_FLOAT, 4)
    tensor = call("TF_AllocateTensor", kind, (c_int64 * len(shape))(*shape), len(shape), c_size_t(width * len(values)))
    data = call("TF_TensorData", tensor)
    if files:
        for row, file in enumerate(map(base64.b64decode, values)):
            call("TF_StringInit", string := c_void_p(data.value + row * width))
            call("TF_StringCopy", string, file, c_size_t(len(file)))
    else:
        ctypes.memmove(data, (c_float * len(values))(*values), width * len(values))
    return tensor


status, graph = call("TF_NewStatus"), call("TF_NewGraph")
tags = (c_char_p * 1)(b"serve")
session = call(
    "TF_LoadSessionFromSavedModel", call("TF_NewSessionOptions"), None, export.encode(), tags, 1, graph, None, status
)
assert call("TF_GetCode", status, returns=c_int) == 0, call("TF_Message", status, returns=c_char_p)

answers = []
for input_name, output_name, shape, values in json.load(sys.stdin):
    tensor, result = tensor_of(shape, values), c_void_p()
    feed, fetch = (byref(end(input_name)), byref(tensor), 1), (byref(end(output_name)), byref(result), 1)
    call("TF_SessionRun", session, None, *feed, *fetch, None, 0, None, status)
    code = call("TF_GetCode", status, returns=c_int)
    answers.append(code or ctypes.cast(call("TF_TensorData", result), POINTER(c_float))[: shape[0]])
print(json.dumps(answers))
