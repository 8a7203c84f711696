"""Usage: c_api.py LIBRARY EXPORT INPUT OUTPUT SHAPE...

Runs an export on floats from standard input through TensorFlow's C API, whose loader TF Serving uses too.
It imports neither TensorFlow nor this package.
"""

import ctypes
import json
import sys
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p


class Output(ctypes.Structure):
    _fields_ = (("operation", c_void_p), ("index", c_int))


library, export, input_name, output_name, *shapes = sys.argv[1:]
tf = ctypes.CDLL(library)


def call(name, *args, returns=c_void_p):
    function = getattr(tf, name)
    function.restype = returns
    result = function(*args)
    return c_void_p(result) if returns is c_void_p else result


def end(name):
    operation, index = name.split(":")
    return Output(call("TF_GraphOperationByName", graph, operation.encode()), int(index))


status, graph, data = call("TF_NewStatus"), call("TF_NewGraph"), sys.stdin.buffer.read()
tags = (c_char_p * 1)(b"serve")
session = call(
    "TF_LoadSessionFromSavedModel", call("TF_NewSessionOptions"), None, export.encode(), tags, 1, graph, None, status
)
assert call("TF_GetCode", status, returns=c_int) == 0, call("TF_Message", status, returns=c_char_p)

answers = []
for shape in map(json.loads, shapes):
    tensor, result = (
        call("TF_AllocateTensor", 1, (c_int64 * len(shape))(*shape), len(shape), c_size_t(len(data))),
        c_void_p(),
    )
    ctypes.memmove(call("TF_TensorData", tensor), data, len(data))
    feed, fetch = (byref(end(input_name)), byref(tensor), 1), (byref(end(output_name)), byref(result), 1)
    call("TF_SessionRun", session, None, *feed, *fetch, None, 0, None, status)
    code = call("TF_GetCode", status, returns=c_int)
    answers.append(code or ctypes.cast(call("TF_TensorData", result), POINTER(c_float))[: shape[0]])
print(json.dumps(answers))
