"""Models that mark each text with its language."""

import io
import json
import string

import pytest
import sentencepiece
import torch
import transformers

import burnish
from burnish.errors import InputError
from tests.recipes.seq2seq import tiny
from tests.release.elsewhere import run_card

PAIRS = [("ein hund", "un chien"), ("eine katze", "un chat"), ("zwei hunde", "deux chiens"), ("ja", "oui")]
CODES = {
    "mbart": ("de_DE", "fr_XX"),
    "mbart50": ("de_DE", "fr_XX"),
    "m2m": ("de", "fr"),
    "nllb": ("deu_Latn", "fra_Latn"),
}
SPECIAL, LETTERS = ["<s>", "<pad>", "</s>", "<unk>"], ["▁", *string.ascii_lowercase]


def tokenizer_of(family, folder):
    if family == "nllb":
        return transformers.NllbTokenizer(vocab={piece: at for at, piece in enumerate(SPECIAL + LETTERS)}, merges=[])
    if family != "m2m":
        kind = transformers.MBartTokenizer if family == "mbart" else transformers.MBart50Tokenizer
        special = SPECIAL if family == "mbart" else ["<unk>", "<s>", "</s>"]
        return kind(vocab=[(piece, -1.0) for piece in special + LETTERS])
    written = io.BytesIO()
    sentences = iter([" ".join(string.ascii_lowercase)])
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=sentences, model_writer=written, model_type="char", vocab_size=30, minloglevel=2
    )
    (folder / "pieces.model").write_bytes(written.getvalue())
    (folder / "pieces.json").write_text(json.dumps({piece: at for at, piece in enumerate(SPECIAL + LETTERS)}))
    return transformers.M2M100Tokenizer(str(folder / "pieces.json"), str(folder / "pieces.model"))


def save_model(family, folder):
    torch.manual_seed(0)
    tokenizer, name = tokenizer_of(family, folder), "MBart" if "mbart" in family else "M2M100"
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 64, "layerdrop": 0.0}
    shape = {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sizes.items()}
    rows = 1 + max(*tokenizer.get_vocab().values(), *getattr(tokenizer, "lang_code_to_id", {}).values())
    config = getattr(transformers, f"{name}Config")(
        vocab_size=rows + 8 * (family == "m2m"), d_model=32, max_position_embeddings=96, scale_embedding=True, **shape
    )
    for part in (getattr(transformers, f"{name}ForConditionalGeneration")(config), tokenizer):
        part.save_pretrained(folder / family)
    return folder / family


def train(family, folder, source, target):
    data = tiny.write_rows(folder / "pairs.jsonl", [{"input": one, "target": other} for one, other in PAIRS])
    settings = {"text.source_language": source, "text.target_language": target, "data.keep_overlap": True}
    settings |= {"train.lr": 1e-2, "monitor.enabled": False}
    model = save_model(family, folder)
    return burnish.train(data, folder / "run", val=data, preset="tiny", model=model, max_steps=120, settings=settings)


@pytest.mark.parametrize("family", ["nllb", *(pytest.param(f, marks=pytest.mark.slow) for f in list(CODES)[:3])])
def test_each_family_gets_its_codes_where_it_expects_them(family, tmp_path):
    run, (sources, targets) = train(family, tmp_path, *CODES[family]), map(list, zip(*PAIRS))
    release = run.path / "release"
    assert run.summary["after"]["exact_match"] == 100

    tokenizer = transformers.AutoTokenizer.from_pretrained(release)
    inputs = tokenizer(sources[0], return_tensors="pt")
    written = transformers.AutoModelForSeq2SeqLM.from_pretrained(release).generate(**inputs)
    read, written = (tokenizer.convert_ids_to_tokens(ids[0].tolist()) for ids in (inputs.input_ids, written))
    source, target = (f"__{code}__" if family == "m2m" else code for code in CODES[family])
    if family == "mbart":
        assert (read[-2:], written[0], written[-1]) == (["</s>", source], target, "</s>")
    else:
        assert (read[0], read[-1], written[:2]) == (source, "</s>", ["</s>", target])
    assert tiny.bare_generate(release, sources) == burnish.load(release).generate(sources) == targets

    burnish.export(run.path, tmp_path / "fast", format="ctranslate2")
    assert burnish.load(tmp_path / "fast").generate(sources) == targets
    if family in ("mbart", "mbart50"):
        burnish.export(run.path, tmp_path / "onnx", format="onnx")
        assert burnish.load(tmp_path / "onnx").generate(sources) == targets
    if family != "nllb":
        expected = burnish.load(release).generate("An input like those it was trained on")
        assert run_card(tmp_path / "fast", tmp_path) == expected + "\n"


@pytest.mark.parametrize(("target", "said"), [("fr", 'no language "fr".* fra_Latn'), (None, "text.target_language")])
def test_a_wrong_code_or_none_stops_before_training(target, said, tmp_path):
    with pytest.raises(InputError, match=said):
        train("nllb", tmp_path, "deu_Latn", target)
    assert not (tmp_path / "run/checkpoints").exists()
