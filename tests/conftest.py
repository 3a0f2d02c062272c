import pytest


@pytest.fixture(scope="session")
def device():
    """Where kernels run: a GPU if there is one, else Triton's interpreter."""
    import torch

    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
