"""Where prism keeps what it can make again."""

import os
from pathlib import Path

import platformdirs


def cache_folder(kind: str) -> Path:
    """The folder for one kind of cached file. It may not exist yet, or be read-only."""
    try:
        root = Path(os.environ.get("PRISM_CACHE") or platformdirs.user_cache_dir("prism"))
        return root.expanduser() / kind
    except RuntimeError:  # There is no home. Nothing can be made here, which callers then report.
        return Path(os.devnull, kind)
