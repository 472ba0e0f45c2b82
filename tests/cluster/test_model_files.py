"""`weights=` on the folders that people have, against `from_pretrained`."""

import importlib

import pytest


def call(job, case, **arguments):
    return getattr(importlib.import_module("tests.support.file_cases"), case)(job, **arguments)


@pytest.mark.parametrize(
    "case", ["old_names", "split_experts", "new_head", "lora", "under_wrappers", "pickled"]
)
def test_it_gives_what_from_pretrained_gives(cluster_of, tmp_path, case, level):
    cluster_of(2).run(call, case=case, folder=tmp_path, level=level)


@pytest.mark.parametrize(
    "case", ["beside_older_files", "with_an_index", "on_the_hub", "refusals", "many_tensors"]
)
def test_files_are_chosen_and_checked(cluster_of, tmp_path, case, level):
    cluster_of(2).run(call, case=case, folder=tmp_path, level=level)


def test_a_sharded_export_in_another_dtype_loads_by_from_pretrained(cluster_of, tmp_path, level):
    cluster_of(2).run(call, case="exported", folder=tmp_path, level=level)
