#!/bin/sh
# Installs a wheel of the last commit, then its git URL, and uses each away from the checkout.
set -eu
checkout=$(cd "$(dirname "$0")/.." && pwd)
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"
export LOOPFUSE_CACHE_DIR="$folder/cache" TORCH_HOME="$folder/torch"
"${PYTHON:-python3}" -m venv venv
venv/bin/pip wheel --quiet --no-deps --wheel-dir wheels "git+file://$checkout"
for package in wheels/*.whl "git+file://$checkout"; do
    venv/bin/pip install --quiet "$package"
    venv/bin/python -c "
import torch
x = torch.randn(40, 40)
torch.testing.assert_close(torch.compile(lambda x: (x @ x).relu(), backend='loopfuse')(x), (x @ x).relu())"
    venv/bin/loopfuse doctor
    venv/bin/loopfuse explain torch.softmax -i 'f32[B,100]' -i dim=1 -o report.html
    venv/bin/loopfuse gen torch.softmax -i 'f32[B,100]' -i dim=1 -o out
    venv/bin/pip uninstall --quiet --yes loopfuse
    venv/bin/python out/test_softmax.py
done
