import io
from types import SimpleNamespace

import pytest

from tilewright.cli import main


@pytest.fixture
def cli(capsys, monkeypatch):
    """Run the command line in this process, and check its exit status."""

    def cli(*words, stdin="", status=0):
        data = stdin if isinstance(stdin, bytes) else stdin.encode()
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
        with pytest.raises(SystemExit) as exit:
            main([str(word) for word in words])
        out, err = capsys.readouterr()
        assert (exit.value.code or 0) == status, out + err
        return SimpleNamespace(out=out, err=err)

    return cli
