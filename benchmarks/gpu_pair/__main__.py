import os
import sys
from pathlib import Path

# So that this process and the services run from a checkout that is not installed.
_PACKAGES = ("cli", "common", "draft_service", "hip_ext", "verifier_service")
_FOLDERS = [str(Path(__file__).resolve().parents[2] / name) for name in _PACKAGES]
sys.path[:0] = _FOLDERS
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*_FOLDERS, os.environ.get("PYTHONPATH")]))

from benchmarks.gpu_pair.command import main  # noqa: E402

main()
