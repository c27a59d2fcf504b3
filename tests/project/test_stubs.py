from pathlib import Path

import draftwire.v1
from scripts.generate_stubs import generate


def test_the_stubs_are_current(tmp_path):
    def stubs(folder):
        return {path.name: path.read_text() for path in folder.glob("*_pb2*")}

    generate(tmp_path)
    fresh = stubs(tmp_path / "draftwire/v1")
    assert len(fresh) == 10
    assert stubs(Path(draftwire.v1.__file__).parent) == fresh, "run `make stubs`"
