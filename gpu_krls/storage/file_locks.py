"""Lock a saved model between processes, and detect that another process has changed it."""

import errno
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from os import fspath
from pathlib import Path

from gpu_krls.atomic import get_hidden_sibling
from gpu_krls.storage.archive import DAMAGE

_NO_LOCK_SUPPORT = errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP


def revision(path: Path) -> object:
    """The checksums of a saved model's parts. None if there is no such file."""
    try:
        with zipfile.ZipFile(path) as archive:
            return [member.CRC for member in archive.infolist()]
    except FileNotFoundError:
        return None
    except DAMAGE:
        return object()  # It equals no other, so it allows no save.


@contextmanager
def lock_file(path: Path, is_required: bool = True) -> Iterator[None]:
    """Wait until no other process or thread holds the lock of `path`, and hold it.

    The lock is a file beside it, since SMB and Windows let nobody open or replace a locked one.
    If it cannot be taken and `is_required` is False, the block runs without it.
    """
    with ExitStack() as stack:
        if path.is_file():
            from filelock import FileLock

            lock_path = get_hidden_sibling(path, ".lock")
            # Whoever may update the model must be able to take the lock. A soft lock would wait
            # for ever on a lock file that an earlier process left.
            lock = FileLock(lock_path, mode=0o666, is_singleton=True, fallback_to_soft=False)
            try:
                stack.enter_context(lock)
            except OSError as error:
                if is_required or error.errno not in _NO_LOCK_SUPPORT:
                    message = (
                        f"its lock {lock_path.name} cannot be taken ({error.strerror}), so a "
                        "simultaneous update could be lost. Copy the model to a local disk, and "
                        "update it there"
                    )
                    raise OSError(error.errno, message, fspath(path)) from error
        yield
