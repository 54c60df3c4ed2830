"""Every error that a user can cause. Each also derives from the built-in class one would expect."""


class TileworkError(Exception):
    """The base of all of Tilework's errors."""


class ArgumentError(TileworkError, ValueError):
    """An argument or a setting has a value that cannot be used."""


class DTypeError(TileworkError, TypeError):
    """An element type does not suit the operation or the memory that it is given to."""


class ShapeError(TileworkError, ValueError):
    """Shapes do not fit together."""


class SizeMismatchError(ShapeError):
    """Two sizes differ that must be equal. If they are symbolic, they may yet turn out to be."""

    sizes: tuple[object, ...] = ()


class AxisError(ShapeError, IndexError):
    """A tensor has no such axis."""


class IndexOutOfRangeError(TileworkError, IndexError):
    """An index lies outside its tensor."""


class InvalidIndexError(TileworkError, IndexError):
    """Something cannot serve as an index, or does not fit the axes that it is given for."""


class TraceError(TileworkError, TypeError):
    """Traced code did something that a trace cannot record."""


class CompileError(TileworkError, RuntimeError):
    """A graph or a kernel cannot be compiled."""

    # The position of the donated input that cannot be updated in place, if that is why.
    position: int | None = None


class RegistryError(TileworkError, LookupError):
    """A registry lacks an entry, or already has it."""


class DeviceError(TileworkError, RuntimeError):
    """A device is unknown or cannot be used."""


class ClusterError(DeviceError):
    """A cluster cannot be reached, or one of its workers has been lost."""


class OutOfMemoryError(TileworkError, MemoryError):
    """A device or the container has too little memory."""


class FormatError(TileworkError, ValueError):
    """A file or a serialized value is damaged, or is not what it should be."""


class NotFoundError(TileworkError, FileNotFoundError):
    """A model or one of its files does not exist."""


class FileError(TileworkError, OSError):
    """A file cannot be written."""


class ExchangeError(TileworkError, BufferError, ValueError):
    """Memory cannot be passed to or from another library in the way that was asked for."""


class UnsupportedError(TileworkError, NotImplementedError):
    """The input is valid, but Tilework cannot run it."""


class MissingPackageError(TileworkError, ImportError):
    """An optional package is not installed."""

    @staticmethod
    def remedy(extra: str) -> str:
        """How to install an extra: by its path, since no package index has Tilework."""
        return f'In a clone of Tilework, run `pip install ".[{extra}]"`.'


class NumericalError(TileworkError, ArithmeticError):
    """A result is NaN or infinite where a number is needed."""


class RetraceWarning(UserWarning):
    """A jitted function has to be traced at every call."""


class LostWriteWarning(UserWarning):
    """A write went to a tensor that nothing can read afterwards."""
