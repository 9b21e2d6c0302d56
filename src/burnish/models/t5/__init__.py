"""Stock encoder-decoders, and the fast routes through T5."""
