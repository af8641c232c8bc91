"""Runs the WebGPU tests on a software Vulkan driver, which micromamba installs outside the checkout. Linux only.

Arguments go to pytest.
"""

import os
import shutil
import subprocess
import sys

from environments import OUTSIDE, ROOT, hand_over, product

DRIVER = OUTSIDE / "lavapipe"
PACKAGES = ["mesa-lavapipe", "libvulkan-loader"]


def description() -> str | None:
    """The file that tells Vulkan's loader where the driver is."""
    return next(map(str, DRIVER.glob("share/vulkan/icd.d/lvp_icd*.json")), None)


if not description() or not (DRIVER / "lib/libvulkan.so.1").exists():
    if not shutil.which("micromamba"):
        sys.exit("Installing the software Vulkan driver needs micromamba on the PATH.")
    shutil.rmtree(DRIVER, ignore_errors=True)
    source = ["--override-channels", "--channel", "conda-forge"]
    if subprocess.call(["micromamba", "create", "--quiet", "--yes", "--prefix", DRIVER, *source, *PACKAGES]):
        sys.exit(f"Could not install {' and '.join(PACKAGES)} into {DRIVER}.")

python = product("[dev,webgpu]")
os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, [str(DRIVER / "lib"), os.environ.get("LD_LIBRARY_PATH")]))
os.environ["VK_ICD_FILENAMES"] = str(description())
os.environ["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"
os.chdir(ROOT)
hand_over(python, "-m", "pytest", "-m", "webgpu", "tests/devices", *sys.argv[1:])
