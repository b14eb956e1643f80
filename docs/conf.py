"""Sphinx's settings for the manual. CONTRIBUTING.md has the command that builds it."""

project = "bayesmf"
author = copyright = "The bayesmf developers"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_title = "bayesmf"

# Pages link to headings as they do on a code host, so that both forms of the manual work.
myst_heading_anchors = 3

default_role = "py:obj"
add_module_names = False
autodoc_typehints = "none"  # the docstrings give the types in users' terms
autodoc_member_order = "bysource"
autodoc_default_options = {
    "members": True,
    "inherited-members": "BaseException, BlockedStep",
    # These serve the command line and PyMC, and are not public.
    "exclude-members": "render, vars, step, setup_chain, stats_dtypes_shapes, default_tune_steps",
}
napoleon_google_docstring = False
napoleon_use_ivar = True
