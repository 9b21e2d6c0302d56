import pytest
import torch

from burnish.release.package import Probes, SpotCheck
from burnish.release.spot_check import NotAtHand, SpotChecks, compare_recorded


@pytest.mark.parametrize("moved", [0.0, 0.01, 0.1, 1.0])
def test_rounding_passes_and_another_step_does_not_even_within_the_tolerance(tmp_path, moved):
    torch.manual_seed(0)
    start, checks = torch.randn(8, 32), SpotChecks(tmp_path)
    trained = start + moved * torch.randn(8, 32)
    for step, exact in ((0, start), (9, trained)):
        checks.write(step, SpotCheck(Probes([], []), {"cls": exact + 0.02 * torch.randn(8, 32)}), "bf16", {})
    [right], [wrong] = (compare_recorded(checks.read(9), {"cls": given}) for given in (trained, start))
    assert right.passed and wrong.passed == (moved < 0.05)


@pytest.mark.parametrize(("was", "becomes"), [(b"\x00\x00\x80\x3f", bytes(4)), (b"a text", b"a test")])
def test_a_damaged_record_is_not_believed(tmp_path, was, becomes):
    checks = SpotChecks(tmp_path)
    checks.write(0, SpotCheck(Probes([], ["a text"]), {"cls": torch.ones(1, 4), "other": torch.ones(1)}), "fp32", {})
    assert checks.has(0)
    [file] = tmp_path.glob("evaluations/*")
    file.write_bytes(file.read_bytes().replace(was, becomes, 1))
    assert not checks.has(0)
    with pytest.raises(NotAtHand, match="damaged"):
        checks.read(0)
