import pytest


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """Keep the tests' models out of the user's cache of hidden states."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COREFIT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield
