"""Run a command, and turn whatever a user can mend into one line."""

import codecs
import functools
import gc
import importlib
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from gpu_krls.cli.messages import logged_notes, note, say
from gpu_krls.cli.parser import build_parser
from gpu_krls.errors import DataWarning, DeviceError, ModelFailedError, OutlierWarning
from gpu_krls.text import command_spelling

_OBJECTS_BETWEEN_COLLECTIONS = 500_000


def _in_ascii(error: Any) -> tuple[str, int]:
    """For what the terminal's encoding lacks."""
    text = error.object[error.start : error.end].replace("×", "x")
    return text.encode("ascii", "backslashreplace").decode(), error.end


def run_as_program() -> int:
    """As `main`, for a process that ends afterwards.

    Most of a short command is imports, and a third of that is the collector looking through them.
    """
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    codecs.register_error("plain", _in_ascii)
    for stream in sys.stdout, sys.stderr:
        stream.reconfigure(errors="plain")  # type: ignore[union-attr]
    status = main()
    gc.freeze()
    return status


def main(arguments: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(arguments)
    try:
        with warnings.catch_warnings(), logged_notes(), command_spelling():
            note_once = functools.cache(note)
            warnings.showwarning = lambda message, *_, **__: note_once(str(message))
            warnings.simplefilter("always", DataWarning)
            warnings.simplefilter("ignore", OutlierWarning)  # The commands name lines, not rows.
            # Imported only now, so that --help answers at once.
            return importlib.import_module(f"gpu_krls.cli.{args.command}").run(args) or 0
    except KeyboardInterrupt:
        kept = getattr(args, "checkpoint", None)
        say("stopped" + (f"; what was finished is in {kept}" if kept else ""))
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        say(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")
    except (ValueError, MemoryError, DeviceError, ModelFailedError) as error:
        say(f"error: {str(error) or 'out of memory'}")
    return 1
