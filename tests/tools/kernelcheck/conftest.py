import pytest

from tests.helpers.kernel_cases import KernelCommand


@pytest.fixture
def cli(tmp_path, capsys):
    return KernelCommand(tmp_path, capsys)
