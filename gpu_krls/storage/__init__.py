"""Saved models, as a header and arrays. docs/model-format.md describes the file."""

from os import PathLike

from gpu_krls import __version__
from gpu_krls.errors import ModelFileError
from gpu_krls.storage.archive import DAMAGE, read_archive, write_archive
from gpu_krls.storage.migrations import Arrays, Header, upgraded

FORMAT, VERSION = "gpu_krls model", 4
CONTRADICTIONS = (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError)
"""What a header or arrays that do not fit each other can raise."""


def write_model(path: str | PathLike[str], header: Header, arrays: Arrays) -> None:
    """Replace the file at once, or not at all."""
    identity = {"format": FORMAT, "version": VERSION, "written_by": __version__}
    write_archive(path, identity | header, arrays)


def damaged(path: str | PathLike[str], error: Exception) -> ModelFileError:
    return ModelFileError(f"{path} is damaged: {type(error).__name__}: {error}")


def read_model(path: str | PathLike[str]) -> tuple[Header, Arrays]:
    """In the current format, whichever it was written in."""
    try:
        header, arrays = read_archive(path)
        if header["format"] != FORMAT:
            raise ValueError("it is of another format")
        version = int(header["version"])
    except (*DAMAGE, TypeError) as error:
        raise ModelFileError(
            f"{path} is not a saved model, or is cut off or damaged: {error}"
        ) from error
    if version > VERSION:
        raise ModelFileError(
            f"{path} is in format {version}, from gpu_krls {header.get('written_by')}; this is "
            f"{__version__}, which reads up to format {VERSION}. Upgrade gpu_krls."
        )
    try:
        return upgraded(header, arrays, VERSION)
    except CONTRADICTIONS as error:
        raise damaged(path, error) from error
