"""With no method named, the draft's config decides, whatever its folder is called."""

import shutil

import pytest

from support.checkpoints import checkpoint
from support.engines import start
from support.speculation import eagle, target


@pytest.mark.parametrize(
    ("layout", "name", "method"),
    [
        (None, "Engram-0.5B", "draft_model"),
        (None, "smaller-than-eagle3", "draft_model"),
        ("original", "my-head", "eagle3"),
        ("speculators", "my-draft_model", "eagle3"),
    ],
)
def test_the_method_comes_from_the_drafts_config(layout, name, method, tmp_path):
    folder = shutil.copytree(eagle(layout)[0] if layout else checkpoint(), tmp_path / name)
    config = {"model": str(folder), "num_speculative_tokens": 2}
    with start(target(), speculative_config=config) as llm:
        assert llm.llm_engine.vllm_config.speculative_config.method == method
