import torch

from ckpt_run.running.pages import Pages


def test_pages_are_taken_over_only_once_nothing_uses_them():
    pages, cpu = Pages(), torch.device("cpu")
    first, second = (pages.copy(torch.full((2**16,), n), cpu, torch.float32) for n in (1, 2))
    freed, alias = first.data_ptr(), second.detach()[:4]
    with pages.reused():
        del first, second
        later = [pages.copy(torch.zeros(2**16), cpu, torch.float32) for _ in range(2)]
    assert later[0].data_ptr() == freed
    assert alias.tolist() == [2] * 4
