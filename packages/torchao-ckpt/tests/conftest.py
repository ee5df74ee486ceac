import pytest
from ckpt_models import save_tiny, token_ids, write_rows


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A tied bfloat16 Llama in several shards. Tests must not change it."""
    return save_tiny(tmp_path_factory.mktemp("llama"), shard="60KB")


@pytest.fixture(scope="session")
def rows(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", token_ids(16, 32))
