import pytest

from tests.fake_gpu.card import Card


@pytest.fixture
def card(tmp_path, monkeypatch, cli):
    return Card(tmp_path, monkeypatch, cli)
