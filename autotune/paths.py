"""Where tilefit's own data and its cache are."""

import os
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
_DATA = PACKAGE / "data" if (PACKAGE / "data").is_dir() else PACKAGE.parent  # a wheel, or a checkout

TEMPLATES = _DATA / "templates"
SEARCH_SPACES = _DATA / "search_spaces"
SHIPPED_RESULTS = _DATA / "results"


def cache_folder() -> Path:
    """Holds cubins, trial journals and the packages that `autotune.load` builds."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tilefit"
    return Path(os.environ.get("TILEFIT_CACHE") or default).absolute()
