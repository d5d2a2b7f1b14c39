import pytest

from kvrelay_core.errors import SetupError
from kvrelay_core.gguf.choice import choose, models_in, tags_of

MODELS = models_in(
    [
        *("README.md", "mmproj-m-F16.gguf", "m.imatrix.gguf", "mtp-m-Q8_0.gguf"),
        *("m-BF16.gguf", "m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-UD-Q4_K_XL.gguf", "m-IQ4_XS.gguf"),
        *("m.q4_0.gguf", "m-Q4_0_4_4.gguf", "m-base-Q5_0.gguf", "m-chat-Q5_0.gguf", "m-imatrix-Q6_K.gguf"),
        *("Q8_0/m-00002-of-00002.gguf", "Q8_0/m-00001-of-00002.gguf"),
    ]
)


@pytest.mark.parametrize(
    ("tag", "name"),
    [
        ("q4_k_m", "m-Q4_K_M.gguf"),
        ("UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        ("Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        ("Q4_0", "m.q4_0.gguf"),
        ("Q6_K", "m-imatrix-Q6_K.gguf"),
        ("Q8_0", "Q8_0/m-00001-of-00002.gguf"),
        ("chat-Q5_0", "m-chat-Q5_0.gguf"),
    ],
)
def test_a_tag_chooses_one_model(tag, name):
    assert choose("a/b", MODELS, tag) == name


@pytest.mark.parametrize("tag", ["Q4_K", "F16", "Q4_XS", "Q4_.*"])
def test_a_tag_that_only_resembles_one_gets_the_list(tag):
    with pytest.raises(SetupError, match=r"no GGUF file for the tag .*; choose from Q8_0, BF16, IQ4_XS"):
        choose("a/b", MODELS, tag)


def test_a_tag_of_several_models_gets_their_names():
    with pytest.raises(SetupError, match=r"several .*from m-base-Q5_0.gguf, m-chat-Q5_0.gguf$"):
        choose("a/b", MODELS, "Q5_0")


def test_every_tag_that_is_offered_chooses_its_model():
    assert [choose("a/b", MODELS, tag) for tag in tags_of(MODELS)] == MODELS
