import os
import sys

import pytest
import torch
from torch import distributed

from burnish.hardware import gather_rows, sum_over_ranks


def contrast(own, everyone):
    return (own @ everyone.T).logsumexp(1).sum()


def one_rank(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    distributed.init_process_group("gloo", store=distributed.FileStore(store, 2), rank=rank, world_size=2)
    whole = torch.randn(5, 3, generator=torch.Generator().manual_seed(0), requires_grad=True)
    expected = contrast(whole, whole)
    expected.backward()
    share = slice(0, 2) if rank == 0 else slice(2, 5)
    own = whole.detach()[share].requires_grad_()
    loss = contrast(own, gather_rows(own))
    loss.backward()
    torch.testing.assert_close(sum_over_ranks(loss), expected.detach())
    torch.testing.assert_close(own.grad, whole.grad[share])
    distributed.destroy_process_group()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="Windows trains in one process")
def test_uneven_rows_on_two_ranks_give_one_ranks_gradient(tmp_path):
    torch.multiprocessing.spawn(one_rank, (str(tmp_path / "store"),), nprocs=2)
