"""Watches what reaches the stub of the CUDA driver."""

import ctypes

from tilewright.runtime import triton_api

_C_TYPES = {"i32": ctypes.c_int32, "i64": ctypes.c_int64, "fp32": ctypes.c_float, "fp64": ctypes.c_double}
_HANDLE, _COUNT = ctypes.c_size_t, ctypes.c_uint
_ON_LAUNCH = ctypes.CFUNCTYPE(None, _HANDLE, _COUNT, _COUNT, _HANDLE, ctypes.POINTER(ctypes.c_void_p))


def watch_launches(stub):
    """A list to which each launch is added. `pointers` are the positions of addresses among its `values`."""
    launches, signatures = [], {}

    def direct_launcher(kernel, original=triton_api.direct_launcher):
        run, function, metadata = original(kernel)
        signatures[function] = list(kernel.src.signature.values())
        return run, function, metadata

    def on_launch(function, programs, threads, stream, parameters):
        types = [_C_TYPES.get(name, _HANDLE) for name in signatures[function]]
        launch = {"function": function, "programs": programs, "threads": threads, "stream": stream}
        launch["values"] = [c_type.from_address(parameters[i]).value for i, c_type in enumerate(types)]
        launch["pointers"] = [i for i, c_type in enumerate(types) if c_type is _HANDLE]
        launches.append(launch)

    triton_api.direct_launcher = direct_launcher
    watch_launches.callback = _ON_LAUNCH(on_launch)  # the stub's pointer does not keep it alive
    ctypes.c_void_p.in_dll(stub, "stub_on_launch").value = ctypes.cast(
        watch_launches.callback, ctypes.c_void_p
    ).value
    return launches
