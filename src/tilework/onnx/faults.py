"""A model's mistakes, which Python and NumPy often meet first, as Tilework's errors."""

from collections.abc import Iterator
from contextlib import contextmanager

from tilework.errors import FormatError, OutOfMemoryError, TileworkError


@contextmanager
def blaming(culprit: str) -> Iterator[None]:
    try:
        yield
    except TileworkError:
        raise
    except MemoryError as error:
        raise OutOfMemoryError(f"{culprit} needs too much memory. Check its sizes.") from error
    except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
        raise FormatError(
            f"{culprit} is malformed: {error}. Check the model with `onnx.checker`."
        ) from error
