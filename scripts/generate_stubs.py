"""Writes the typed Python stubs for protos/ into the folder given."""

import os
import subprocess
import sys
from pathlib import Path

PROTOS = Path(__file__).resolve().parent.parent / "protos"


def generate(folder: Path) -> None:
    outputs = [f"--{kind}_out={folder}" for kind in ("python", "grpc_python", "mypy", "mypy_grpc")]
    sources = sorted(str(path.relative_to(PROTOS)) for path in PROTOS.rglob("*.proto"))
    plugins = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(
        [sys.executable, "-m", "grpc_tools.protoc", f"-I{PROTOS}", *outputs, *sources],
        env={**os.environ, "PATH": plugins},
        check=True,
    )
    for serviceless in folder.glob("draftwire/v1/options_pb2_grpc.py*"):
        serviceless.unlink()


if __name__ == "__main__":
    generate(Path(sys.argv[1]))
