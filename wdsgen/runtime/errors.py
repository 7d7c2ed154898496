"""The exceptions and the warning that users see."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


class WdsgenError(Exception):
    """The base of every error caused by input. Its message says where, what, and what to do."""


class StorageError(WdsgenError):
    """A file could not be read or written. The data may be sound, so `--on-error skip` never hides it."""


class MissingError(StorageError):
    """There is no such file."""


class NoRepositoryError(MissingError):
    """The Hugging Face Hub has no such repository, or none that this login may see."""


class DeniedError(StorageError):
    """The storage refused access. A bucket that may not be listed answers this way for missing files too."""


class StorageUnavailable(StorageError):
    """An outage, or a lapse of the credentials, has outlasted the wait. It says nothing about the file."""


class OptionNeededError(WdsgenError):
    """A sound sample cannot be handled with the given options, so `--on-error skip` never hides it."""


class ConflictError(WdsgenError):
    """Another process has changed the set in a way that conflicts with this change."""


class DamagedError(WdsgenError):
    """Stored bytes are not what was written."""


class WdsgenWarning(UserWarning):
    """Something that works, but may not be what was meant."""


def warn(message: str) -> None:
    warnings.warn(message, WdsgenWarning, stacklevel=3)


def announce(message: str) -> None:
    """Say what a long run is about to do. Commands print it; in Python it goes to the "wdsgen" logger."""
    logging.getLogger("wdsgen").info(message)


def cause_of(error: BaseException) -> str:
    """The first line of another library's error, for use inside one of our sentences."""
    lines = str(error).strip().splitlines()
    return lines[0][:300].rstrip(".") if lines else type(error).__name__


@contextmanager
def errors_about(where: object, cure: str = "") -> Iterator[None]:
    """Complete an error of the block that gives its cause alone. A `StorageError` is complete already."""
    try:
        yield
    except StorageError:
        raise
    except WdsgenError as error:
        raise WdsgenError(f"{where}: {str(error).rstrip('.')}." + (cure and f" {cure}.")) from None
