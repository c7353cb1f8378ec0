#!/usr/bin/env bash
# Gradescope runs this once, to build the image. Ubuntu 22.04 has Python 3.10, which is too old,
# and its python3.11 is a release candidate. So we take conda-forge's, with conda's own library.
set -euo pipefail
root="${AUTOGRADER:-/autograder}"

if ! python3 -m pip --version; then
    apt-get update
    DEBIAN_FRONTEND=noninteractive apt-get install -y python3-pip
fi
export PIP_NO_CACHE_DIR=1
python3 -m pip install --target "$root/bootstrap" py-rattler==0.28.0
PYTHONPATH="$root/bootstrap" python3 - "$root/python" <<'END'
import asyncio, sys, rattler

async def main():
    system = rattler.VirtualPackage.detect()
    packages = await rattler.solve(["conda-forge"], ["python=3.11", "pip"], virtual_packages=system)
    await rattler.install(packages, sys.argv[1], show_progress=False)

asyncio.run(main())
END

cd "$root/source/stepllm"
"$root/python/bin/python" scripts/install.py --cpu
"$root/python/bin/python" -c "import course.grade.warm"    # fail now, and not on a submission
