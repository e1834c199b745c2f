import pytest
import torch
from hypothesis import HealthCheck, settings

QUICK = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
settings.register_profile("quick", QUICK, max_examples=25)
# pytest --hypothesis-profile long
settings.register_profile("long", QUICK, max_examples=500, derandomize=False)
settings.load_profile("quick")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def own_folder_and_seed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
