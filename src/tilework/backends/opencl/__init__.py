"""The OpenCL back end, through pyopencl."""


def register() -> None:
    from tilework.backends.opencl.device import discover

    discover()
