"""Running a program as somebody would who has installed only some packages."""

import os
import re
import subprocess
import sys
from importlib.metadata import PackageNotFoundError, distribution

from packaging.requirements import Requirement
from PIL import Image


def link_packages(names, folder):
    """These distributions, and all that they require, in a folder of links."""
    folder.mkdir(exist_ok=True)
    waiting, seen = [Requirement(name) for name in names], set()
    while waiting:
        wanted = waiting.pop()
        try:
            found = distribution(wanted.name)
        except PackageNotFoundError:
            continue
        if (key := (found.name, *sorted(wanted.extras))) in seen:
            continue
        seen.add(key)
        for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
            if not (folder / top).is_symlink():
                (folder / top).symlink_to(found.locate_file(top))
        for each in map(Requirement, found.requires or ()):
            if not each.marker or any(each.marker.evaluate({"extra": extra}) for extra in ("", *wanted.extras)):
                waiting.append(each)
    return folder


def run_card(release, scratch, first_on_path=None):
    """The card's example, with the packages that the card lists and no other. Returns what it prints."""
    card = (release / "README.md").read_text(encoding="utf-8")
    packages = link_packages(re.search(r"`pip install (.*?)`", card)[1].split(), scratch / "packages")
    program = re.search(r"```python\n(.*?)```", card, re.DOTALL)[1].replace('path = "."', f"path = {str(release)!r}")
    Image.new("P", (641, 377), 3).save(scratch / "photo.jpg", "PNG")
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_MODULES_CACHE": str(scratch / "modules")}
    environment["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, [first_on_path, packages])))
    done = subprocess.run(
        [sys.executable, "-S", "-c", program], cwd=scratch, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
