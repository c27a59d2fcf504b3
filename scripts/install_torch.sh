#!/usr/bin/env bash
# Installs the build of torch that suits this machine, for the Python given. TORCH_INDEX, a URL
# or "rocm", overrides the choice.
# PyPI's Linux build is for NVIDIA GPUs: gigabytes larger, and of no use without one.
set -euo pipefail

python=${1:?usage: install_torch.sh PYTHON}
torch=torch==2.13.0
indexes=https://download.pytorch.org/whl
install() { "$python" -m pip install --quiet "$@" "$torch"; }

echo "Installing $torch"
if [[ ${TORCH_INDEX:-} == rocm || (-z ${TORCH_INDEX:-} && -e /dev/kfd) ]]; then # the AMD GPU driver
  install --index-url "$indexes/rocm7.2"
elif [[ -n ${TORCH_INDEX:-} ]]; then
  install --index-url "$TORCH_INDEX"
elif install --no-deps --no-index 2>/dev/null; then
  : # pip is configured with a local copy
elif nvidia-smi >/dev/null 2>&1; then
  install
elif ! install --no-deps --retries 1 --timeout 15 --index-url "$indexes/cpu"; then
  echo "PyTorch's CPU index is out of reach, so torch comes from the default one."
  install
fi
