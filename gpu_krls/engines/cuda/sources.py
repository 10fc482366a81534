"""Joins files of kernels/ into the text that NVRTC compiles."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

_PACKAGE = Path(__file__).parents[2]
# Inside the package once installed, beside it in a checkout.
KERNEL_FOLDER = (
    _PACKAGE / "kernels" if (_PACKAGE / "kernels").is_dir() else _PACKAGE.parent / "kernels"
)


@dataclass(frozen=True)
class Program:
    """One compilation unit. Headers are joined in, as CuPy's cache ignores edits to includes."""

    OPTIONS: ClassVar[tuple[str, ...]] = ("--std=c++17",)

    files: tuple[str, ...]
    macros: tuple[tuple[str, object], ...] = ()

    @functools.cached_property
    def source(self) -> str:
        lines = [f"#define {name} {value}" for name, value in self.macros]
        for name in self.files:
            lines += [f'#line 1 "{name}"', (KERNEL_FOLDER / name).read_text("utf-8")]
        # CuPy writes the source in the locale's encoding, which may lack the comments' symbols.
        return "\n".join(lines).encode("ascii", "ignore").decode()
