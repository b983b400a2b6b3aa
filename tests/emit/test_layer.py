"""Which packages hold MLALayer, and what `emit --model` keeps for it."""

import pytest

from autotune.runtime.layer import GLUE, OPERATIONS, SPARSE_GLUE, SPARSE_OPERATIONS
from tests.layer.models import checkpoint, config_of
from tests.packages import untuned_package
from tests.samples import OP, fresh, row, write_results


def test_a_package_with_all_its_operations_exports_the_layer_and_not_its_glue(builder):
    kernels = untuned_package(builder, (*OPERATIONS, *SPARSE_OPERATIONS))
    assert "MLALayer" in kernels.__all__ and kernels.MLALayer.__module__ == kernels.__name__
    assert all(hasattr(kernels, name) for name in kernels.__all__)
    assert not any(hasattr(kernels, name) for name in (*GLUE, *SPARSE_GLUE))


def test_a_package_of_the_dense_operations_has_the_dense_layer_and_names_what_a_sparse_one_needs(builder):
    kernels, dense, sparse = untuned_package(builder, OPERATIONS), config_of("deepseek-v3"), config_of("deepseek-v3.2")
    assert not kernels.MLALayer.from_state_dict(dense, checkpoint(dense)).has_indexer
    with pytest.raises(kernels.NotTunedError, match=r"index_topk .*`tilefit emit`.* sparse_mla layer_index\."):
        kernels.MLALayer.from_state_dict(sparse, checkpoint(sparse))


@pytest.mark.parametrize("names", [GLUE[:1], GLUE[1:], [name for name in OPERATIONS if name != "merge_states"]])
def test_a_package_with_fewer_imports_and_has_no_layer(builder, names):
    kernels = untuned_package(builder, names)
    assert not hasattr(kernels, "MLALayer") and all(hasattr(kernels, name) for name in kernels.__all__)


def test_a_model_keeps_the_rows_of_its_other_projections_at_its_own_size(cli, tmp_path, shipped):
    rows = [row(64), row(64, n=3072, k=1536), row(64, n=4096, k=512), row(64, n=7168, k=2048), row(64, n=7168, k=4096)]
    results = write_results(tmp_path / "results", fresh(rows))
    options = "--model=deepseek-v3", "--tp=8", "--results", results, "--out", tmp_path / "out", "--json"
    assert cli("emit", OP.name, *options).json()["rows"] == 4


@pytest.mark.parametrize(("model", "kept"), [("deepseek-v3", 1), ("deepseek-v3.2", 3)])
def test_a_sparse_model_keeps_the_rows_of_its_indexer(cli, tmp_path, shipped, model, kept):
    results = write_results(tmp_path / "results", fresh([row(64), row(64, n=8192, k=1536), row(64, n=192, k=7168)]))
    options = f"--model={model}", "--results", results, "--out", tmp_path / "out", "--json"
    assert cli("emit", OP.name, *options).json()["rows"] == kept
