import pytest
from tuning import EXAMPLES, python


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    home = tmp_path_factory.mktemp("examples")
    status, output = python(home, EXAMPLES / "make_inputs.py", "inputs", "--diffusion")
    assert status == 0, output
    return home / "inputs"


@pytest.fixture
def home(tmp_path, inputs):
    (tmp_path / "inputs").symlink_to(inputs)
    return tmp_path
