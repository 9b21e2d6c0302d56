"""`data.stream`: training rows that stay in their WebDataset shards or Parquet files, and are read when needed."""

from burnish.readers.stream.rows import Stream, StreamSource

__all__ = ["Stream", "StreamSource"]
