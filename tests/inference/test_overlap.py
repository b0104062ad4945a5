from concurrent.futures import ThreadPoolExecutor

from fastai_ext.inference.overlap import batches, started_ahead


def test_work_runs_only_so_far_ahead_and_keeps_its_order():
    items = iter(range(10))
    with ThreadPoolExecutor(3) as pool:
        results = started_ahead(pool, str, items, 2)
        assert next(results).result() == "0"
        assert next(items) == 3
        assert [it.result() for it in results] == list("12456789")


def test_a_batch_has_one_kind_and_the_size_that_its_first_item_allows():
    found = batches("aaaaabbba", str, {"a": 2, "b": 5}.get)
    assert list(map("".join, found)) == ["aa", "aa", "a", "bbb", "a"]
