import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from burnish.recipes.seq2seq.start import missing_characters, nearest_token, small_tokenizer, with_characters
from tests.models.tiny_text import bart_tokenizer, t5_tokenizer

AWKWARD = ["a < 3 AND b <= 4 AND c <> 5", "x<3", '{"a": 1}', "río \\ ~ ^ `", "你好 😀"]


def round_trip(tokenizer, text):
    return tokenizer.decode(tokenizer(text).input_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def test_awkward_texts_survive_and_old_ids_hold_after_saving(tmp_path):
    old = t5_tokenizer()
    old.add_tokens(["<table>"])
    assert all(round_trip(old, text) != text for text in AWKWARD)
    with_characters(old, missing_characters(old, AWKWARD)).save_pretrained(tmp_path)
    new = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert [round_trip(new, text) for text in AWKWARD] == AWKWARD
    assert new("SELECT <extra_id_0> <table> a").input_ids == old("SELECT <extra_id_0> <table> a").input_ids
    assert sorted(new.get_vocab().values()) == list(range(len(old) + 11))


@settings(derandomize=True, max_examples=15, deadline=None)
@given(
    st.lists(st.text(st.characters(categories=["L", "N", "P", "S"], exclude_characters="▁"), min_size=1), min_size=1)
)
def test_any_words_survive(words):
    text, tokenizer = " ".join(words), t5_tokenizer()
    assert round_trip(with_characters(tokenizer, missing_characters(tokenizer, [text])), text) == text


def from_backend(model, normalizer=None):
    backend = tokenizers.Tokenizer(model)
    backend.decoder, backend.normalizer = tokenizers.decoders.Fuse(), normalizer
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>")


def test_characters_are_added_as_the_normaliser_leaves_them():
    model = tokenizers.models.BPE({"<unk>": 0, "a": 1, "2": 2}, [], unk_token="<unk>")
    tokenizer = from_backend(model, tokenizers.normalizers.NFKC())
    assert missing_characters(tokenizer, ["a²n\u0303"]) == ["ñ"]
    assert round_trip(with_characters(tokenizer, ["ñ"]), "a²n\u0303") == "a2ñ"


def test_a_tokenizer_of_whole_words_is_left_as_it_is():
    tokenizer = from_backend(tokenizers.models.WordLevel({"<unk>": 0, "a": 1}, unk_token="<unk>"))
    assert with_characters(tokenizer, missing_characters(tokenizer, ["ñ"])) is tokenizer


@pytest.mark.parametrize("build", [bart_tokenizer, transformers.ByT5Tokenizer])
def test_a_tokenizer_of_bytes_lacks_nothing(build):
    assert missing_characters(build(), AWKWARD) == []


def test_a_new_letter_starts_from_its_plain_form():
    tokenizer = t5_tokenizer()
    assert tokenizer.convert_ids_to_tokens([nearest_token(tokenizer, new) for new in "í{"]) == ["i", "<unk>"]


def test_the_small_tokenizer_writes_its_texts_and_common_words_whole():
    tokenizer = small_tokenizer([*AWKWARD, "AND"], words=1, least_size=100)
    assert [round_trip(tokenizer, text) for text in AWKWARD] == AWKWARD
    assert tokenizer.tokenize("AND río") == ["▁AND", "▁", "r", "í", "o"]
    assert len(tokenizer) == 100
