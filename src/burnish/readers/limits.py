"""How much the readers take. docs/data.md lists these."""

# Pillow's own limit, so that a release opens every image that trained it.
MAX_PIXELS = 178_956_970
MAX_LINE_CHARACTERS = 16_000_000
MAX_COLUMNS = 20_000
MAX_JSON_BYTES = 1_000_000_000
MAX_JSON_DEPTH = 100
MAX_ARCHIVE_MEMBERS = 1_000_000
MAX_MEMBER_BYTES = 256_000_000

_MAX_GROWTH = 200


def unpacked_limit(packed_bytes: int) -> int:
    """The most that a compressed file of this size may unpack to."""
    return max(MAX_MEMBER_BYTES, _MAX_GROWTH * packed_bytes)
