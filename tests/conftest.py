import pytest
import torch
from hypothesis import HealthCheck, settings

QUICK = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
settings.register_profile("quick", QUICK, max_examples=25)
# pytest --hypothesis-profile long
settings.register_profile("long", QUICK, max_examples=500, derandomize=False)
settings.load_profile("quick")
torch.set_num_threads(1)


@pytest.fixture(autouse=True, scope="session")
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FREEZECLI_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def own_folder_and_seed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def pytest_addoption(parser):
    parser.addoption("--models", type=int, default=20, help="how many random models to export to ONNX")
    parser.addoption("--first-model", type=int, default=0, help="the seed of the first")


def pytest_generate_tests(metafunc):
    if "model_seed" in metafunc.fixturenames:
        first = metafunc.config.getoption("first_model")
        metafunc.parametrize("model_seed", range(first, first + metafunc.config.getoption("models")))
