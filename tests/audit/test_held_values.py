"""The walk through what a module holds stays short, however much that is."""

from types import SimpleNamespace

from lightning_logfix._user_code.held_values import held_by


def test_large_data_is_not_walked_and_hides_nothing():
    outputs = []
    data = {query: dict.fromkeys(range(300), 0.5) for query in range(1000)}
    found = [value for _, value in held_by(SimpleNamespace(all={"data": data, "own": {"outputs": outputs}}))]
    assert len(found) < 11_000 and any(value is outputs for value in found)
