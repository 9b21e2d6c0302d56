"""Fine-tuning an encoder-decoder on pairs of texts."""

from burnish.recipes.seq2seq.recipe import Seq2SeqRecipe

RECIPE = Seq2SeqRecipe
