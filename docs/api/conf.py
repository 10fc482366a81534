"""Sphinx's settings for the API reference, which is built from the docstrings."""

from typing import Any

from gpu_krls import __version__

project = "gpu_krls"
release = __version__

extensions = ["sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
default_role = "code"
smartquotes_action = "D"  # Only dashes: quoted values such as "auto" must be fit to copy.
add_module_names = False
toc_object_entries_show_parents = "hide"

autosummary_generate = False
autodoc_typehints = "none"  # The docstrings give the types, with their shapes.
autodoc_default_options = {"members": True, "inherited-members": True}
napoleon_google_docstring = False
napoleon_use_param = False
napoleon_use_rtype = False
napoleon_custom_sections = [("Attributes", "params_style")]

html_theme = "furo"
html_title = f"gpu_krls {release}"
html_static_path = ["static"]
html_css_files = ["tables.css"]
html_show_copyright = False
html_copy_source = False

_FOR_SAVING = {"contents", "from_contents"}


def _skip(app: Any, what: str, name: str, member: Any, skip: bool, options: Any) -> bool:
    """A class shows only this package's methods. Its docstring lists the attributes."""
    is_ours = (getattr(member, "__module__", None) or "").startswith("gpu_krls.")
    return skip or name in _FOR_SAVING or not (callable(member) and is_ours)


def setup(app: Any) -> None:
    app.connect("autodoc-skip-member", _skip)
