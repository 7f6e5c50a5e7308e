import os

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def private_cache(request, tmp_path_factory):
    """Tests leave the user's cache alone. Theirs lasts, so that kernels compile only once."""
    cache = getattr(request.config, "cache", None)
    os.environ["PRISM_CACHE"] = str(cache.mkdir("prism") if cache else tmp_path_factory.mktemp("c"))
