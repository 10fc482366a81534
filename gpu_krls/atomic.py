"""Write a file so that a crash leaves either the old contents or the new, whole."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


def check_writable(path: str | os.PathLike[str]) -> None:
    """A rename would replace a read-only file, and root could write to one."""
    if os.path.isfile(path) and not (os.access(path, os.W_OK) and os.stat(path).st_mode & 0o222):
        raise PermissionError(
            errno.EACCES, "it is read-only, so it is not replaced", os.fspath(path)
        )


def get_hidden_sibling(path: Path, suffix: str) -> Path:
    """Return a hidden path beside `path`, whose name is within the usual limit of 255 bytes."""
    stem = os.fsencode(path.name[:100])[:200].decode(errors="ignore")
    return path.with_name(f".{stem}{suffix}")


def _give_same_owner(draft: Path, target: Path) -> bool:
    old, new = target.stat(), draft.stat()
    try:
        if (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
            os.chown(draft, old.st_uid, old.st_gid)
    except PermissionError:
        return False
    shutil.copymode(target, draft)
    return True


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """The file keeps its owner, group and permissions."""
    if os.path.exists(path) and not os.path.isfile(path):
        with open(path, "wb") as device:  # such as /dev/stdout, which must not be replaced
            yield device
        return
    check_writable(path)
    target = Path(path).resolve()
    draft = get_hidden_sibling(target, f".{uuid.uuid4().hex}.partial")
    try:
        with open(draft, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if not target.exists() or _give_same_owner(draft, target):
            draft.replace(target)
        else:
            # Only root can give a file away. Should the copy fail, the new contents stay beside it.
            whole = draft.replace(draft.with_suffix(".whole"))
            shutil.copyfile(whole, target)
            whole.unlink()
    except OSError as error:
        raise type(error)(error.errno, error.strerror, os.fspath(path)) from error
    finally:
        draft.unlink(missing_ok=True)
