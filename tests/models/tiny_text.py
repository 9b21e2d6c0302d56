"""Small encoder-decoders with random weights, one of each kind that burnish treats differently."""

import string

import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

KINDS = ["t5", "flan", "mt5", "bart"]
PACKED_KINDS = ["t5", "flan", "mt5"]
SPARE_ROWS = 3


def t5_tokenizer():
    """Like T5's own, it has sentinels at its end, lacks "<", braces and accents, and asks for the harmful clean-up."""
    characters = string.ascii_letters + string.digits + "▁.,:!?=>()*'\"_"
    pieces = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *((character, -8.0) for character in characters)]
    pieces += [(f"▁{word}", -5.0) for word in ("SELECT", "name", "FROM", "WHERE", "with", "boats", "ships")]
    pieces += [("<extra_id_1>", 0.0), ("<extra_id_0>", 0.0)]
    return transformers.T5Tokenizer(vocab=pieces, extra_ids=2, clean_up_tokenization_spaces=True)


def bart_tokenizer():
    pieces = ["<s>", "<pad>", "</s>", "<unk>", *sorted(ByteLevel.alphabet()), "<mask>"]
    return transformers.BartTokenizer(vocab={piece: index for index, piece in enumerate(pieces)}, merges=[])


def tiny_model(kind):
    """The model, in eval mode with every tensor perturbed, and its tokenizer."""
    torch.manual_seed(0)
    tokenizer = bart_tokenizer() if kind == "bart" else t5_tokenizer()
    if kind == "bart":
        sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 24}
        shape = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
        config = transformers.BartConfig(vocab_size=len(tokenizer), d_model=16, max_position_embeddings=96, **shape)
        model = transformers.BartForConditionalGeneration(config)
    else:
        shape = {"d_model": 16, "d_kv": 6, "num_heads": 3, "d_ff": 24, "num_layers": 3, "num_decoder_layers": 2}
        shape |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12}
        shape |= {"vocab_size": len(tokenizer) + SPARE_ROWS, "decoder_start_token_id": 0}
        if kind == "flan":
            shape |= {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
        family = "MT5" if kind == "mt5" else "T5"
        config = getattr(transformers, f"{family}Config")(**shape)
        model = getattr(transformers, f"{family}ForConditionalGeneration")(config)
        if kind == "flan":
            model.lm_head.weight = torch.nn.Parameter(0.25 * torch.randn_like(model.lm_head.weight))
    with torch.no_grad():
        for param in model.parameters():
            param.add_(0.2 * torch.randn_like(param))
    return model.eval(), tokenizer


def save_tiny_model(kind, folder):
    for part in tiny_model(kind):
        part.save_pretrained(folder)
    return folder


def random_ids(lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(4, 80, (length,), generator=generator).tolist() for length in lengths]
