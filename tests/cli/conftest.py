import pytest

from fastai_ext.cli import main


def succeed(command):
    assert main(list(map(str, command))) == 0


@pytest.fixture
def cli(capsys):
    """Run a command, check its status, and return what it printed."""

    def run(*command, status=0):
        capsys.readouterr()
        found, output = main(list(map(str, command))), capsys.readouterr()
        assert found == status, output
        return output.err if status else output.out

    return run
