#!/usr/bin/env bash
# Compiles the extension for MI200, MI300 and MI350 into the folder given, and fails if a kernel
# spills registers or uses scratch memory.
#
# With ROCm installed this is one hipcc call. Without it, as in CI, it puts a toolchain together from
# LLVM 22, ROCm's device libraries (conda-forge) and the HIP headers in Triton's wheel. AMD does not
# support that mix: it proves that the kernels compile, and is not for deployment.
set -euo pipefail

out=${1:?usage: build.sh OUTPUT_FOLDER}
python=${PYTHON:-python3}
gpus=(gfx90a gfx942 gfx950)
mkdir -p "$out"

if command -v hipcc >/dev/null; then
  compiler=(hipcc)
else
  clang=/usr/lib/llvm-22/bin/clang++
  if [[ ! -x $clang ]] || ! command -v micromamba >/dev/null; then
    echo "make hip needs ROCm's hipcc, or micromamba with Debian's clang-22, lld-22, clang-tools-22 and llvm-22" >&2
    exit 1
  fi
  toolchain=${XDG_CACHE_HOME:-$HOME/.cache}/draftwire/hip-toolchain
  bitcode=$toolchain/device-libs/lib/amdgcn/bitcode
  headers=$toolchain/triton/backends/amd
  if [[ ! -d $bitcode ]]; then
    micromamba create --quiet --yes --prefix "$toolchain/device-libs" --channel conda-forge --no-deps \
      rocm-device-libs=6.4.3
  fi
  if [[ ! -d $headers/include/hip ]]; then
    "$python" -m pip download --quiet --no-deps --dest "$toolchain" triton==3.9.0
    unzip -q "$toolchain"/triton-3.9.0*.whl 'triton/backends/amd/include/hip/*' -d "$toolchain"
    rm "$toolchain"/triton-3.9.0*.whl
  fi
  compiler=("$clang" -mcode-object-version=5 --rocm-path="$headers" --hip-version=7.1.0
    --rocm-device-lib-path="$bitcode")
fi

"$python" -P "$(dirname "$0")/draftwire_accept/build.py" hip "$out" "$(IFS=,; echo "${gpus[*]}")" "${compiler[@]}" \
  -Wall -Werror -Rpass-analysis=kernel-resource-usage 2>"$out/resources.txt" || { cat "$out/resources.txt" >&2; exit 1; }

for gpu in "${gpus[@]}"; do
  grep -qa "amdhsa--$gpu" "$out/libaccept_hip.so" || { echo "no code object for $gpu" >&2; exit 1; }
done
costs=$(grep -E 'ScratchSize|Spill' "$out/resources.txt")
if grep -E ': [1-9][0-9]* \[-R' <<<"$costs" >&2; then
  echo "a kernel spills or uses scratch memory" >&2
  exit 1
fi
echo "built $out/libaccept_hip.so with no scratch use or spills; see $out/resources.txt"
