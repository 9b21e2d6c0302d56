from types import SimpleNamespace

import pytest

from burnish.errors import InputError
from burnish.recipes.seq2seq.data import Sequences, TextCodec, pack
from tests.models.tiny_text import bart_tokenizer, t5_tokenizer


def tokenised(input_ids, labels):
    extra = {"input_ids": input_ids, "labels": labels}
    return [SimpleNamespace(input=None, target=None, extra=extra, where="pairs.arrow, row 3")]


@pytest.mark.parametrize("build", [t5_tokenizer, bart_tokenizer])
@pytest.mark.parametrize("limit", [4, 9, 100])
def test_inputs_are_cut_as_the_tokenizer_cuts_them(build, limit):
    tokenizer = build()
    tokenizer.model_max_length = limit
    codec = TextCodec(tokenizer, "do: ", tokenizer.eos_token_id)
    (ids,) = codec.inputs(["boats with sails"])
    assert codec.cut_input(ids) == tokenizer("do: boats with sails", truncation=True).input_ids


@pytest.mark.parametrize("labels", [[7, 8, 1], [7, 8, 1, -100, -100], [7, 8, 1, 0, 0], [7, 8]])
def test_stored_labels_lose_their_padding_and_end_once(labels):
    codec, records = TextCodec(t5_tokenizer(), "", 1), tokenised([5, 1, 0, 0], labels)
    assert (list(codec.record_inputs(records)), list(codec.record_targets(records))) == ([[5, 1]], [[7, 8, 1]])


@pytest.mark.parametrize(
    ("labels", "problem"), [([-100, 0], "nothing but padding"), ([5, 9000], "id 9000"), ([-1], "id -1")]
)
def test_unusable_labels_are_refused_with_their_place(labels, problem):
    with pytest.raises(InputError, match=f"pairs.arrow, row 3.*{problem}"):
        list(TextCodec(t5_tokenizer(), "", 1).record_targets(tokenised([5], labels)))


def test_each_target_is_shifted_by_itself():
    targets = Sequences([[7, 8, 1], [1], [9, 1]])
    batch = pack([[3], [4, 5], [6]], [targets[row] for row in range(3)], start_id=0)
    assert batch["decoder_ids"].tolist() == [0, 7, 8, 0, 0, 9]
    assert batch["labels"].tolist() == [7, 8, 1, 1, 9, 1]
