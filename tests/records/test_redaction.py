from pathlib import PurePosixPath

import pytest

from torchlens_nb.records.redaction import looks_private

PRIVATE = [
    "/scratch/run/weights",
    "~/cache",
    "../up",
    "runs/first",
    "C:\\models\\best",
    "\\\\server\\share",
    "s3://bucket",
    "best.ckpt",
    PurePosixPath("here"),
    ["fine", "/tmp/x"],
    {"password": "12345"},
    "hf_" + "a1" * 10,
    "sk-" + "b2" * 10,
    "Bearer abc",
    "token=abc",
    "0f" * 16,
]
ORDINARY = [
    "bij,bjk->bik",
    "...ij,...jk",
    "b (h d) -> b h d",
    "cuda:0",
    "nearest-exact",
    "scaled_dot_product_attention_with_a_long_name_2",
    1e-05,
    (1, -1),
    None,
]


@pytest.mark.parametrize("value", PRIVATE)
def test_paths_and_credentials_are_found(value):
    assert looks_private(repr(value))


@pytest.mark.parametrize("value", ORDINARY)
def test_ordinary_arguments_are_left(value):
    assert not looks_private(repr(value))


def test_a_keyword_gives_away_a_string_but_not_a_number():
    assert looks_private("'abc'", "access_token")
    assert not looks_private("50256", "pad_token")
