import pytest
import torch

import tilewright as tw


@pytest.fixture(autouse=True)
def on_the_cpu():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    with tw.target("cpu"):
        yield
    torch.set_num_threads(threads)
