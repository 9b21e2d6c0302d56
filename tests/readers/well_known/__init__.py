"""Small imitations of well-known data sets and of what tools export, each with the records that it holds."""

from tests.readers.well_known import captions, labels, masks, pairs  # noqa: F401 (they fill LAYOUTS)
from tests.readers.well_known.making import LAYOUTS

__all__ = ["LAYOUTS"]
