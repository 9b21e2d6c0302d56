import pytest
import torch

from burnish.release.package import Probes, SpotCheck
from burnish.release.spot_check import SpotChecks, compare_recorded


@pytest.mark.parametrize("moved", [0.0, 0.01, 0.1, 1.0])
def test_rounding_passes_and_another_step_does_not_even_within_the_tolerance(tmp_path, moved):
    torch.manual_seed(0)
    start, checks = torch.randn(8, 32), SpotChecks(tmp_path)
    trained = start + moved * torch.randn(8, 32)
    for step, exact in ((0, start), (9, trained)):
        checks.write(step, SpotCheck(Probes([], []), {"cls": exact + 0.02 * torch.randn(8, 32)}), "bf16", {})
    [right], [wrong] = (compare_recorded(checks.read(9), {"cls": given}) for given in (trained, start))
    assert right.passed and wrong.passed == (moved < 0.05)
