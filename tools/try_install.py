"""Install burnish as its users would, and run the demo: `make try-install`.

It makes two fresh environments outside the checkout. One gets a wheel, and the other the checkout's git URL. Both hold
the last commit, so a file that was never added is missed here as it would be there.
"""

import argparse
import json
import os
import subprocess
import sysconfig
import tempfile
import venv
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
HEAVY = ("torch*", "functorch", "triton*", "nvidia*", "cuda*")


class Environment:
    def __init__(self, folder: Path, borrowed: Path | None) -> None:
        self.folder = folder
        self.programs = folder / "venv" / ("Scripts" if os.name == "nt" else "bin")
        venv.create(folder / "venv", with_pip=True, symlinks=os.name != "nt")
        if borrowed:
            packages = self.output("python", "-c", "import sysconfig; print(sysconfig.get_path('purelib'))")
            Path(packages, "borrowed.pth").write_text(f"{borrowed}\n")

    def output(self, program: str, *words: str | Path) -> str:
        print("$", program, *words, flush=True)
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        variables["BURNISH_CACHE"] = str(self.folder.parent / "cache")
        command = [self.programs / program, *words]
        done = subprocess.run(command, cwd=self.folder, env=variables, stdout=subprocess.PIPE, text=True)
        if done.returncode:
            raise SystemExit(f"{done.stdout}\nFAILED: that command ended with code {done.returncode}.")
        return done.stdout.strip()


def borrowed_torch(folder: Path) -> Path:
    """Links to this interpreter's torch and CUDA libraries. Every other dependency is really installed."""
    folder.mkdir()
    for path in (path for pattern in HEAVY for path in Path(sysconfig.get_path("purelib")).glob(pattern)):
        (folder / path.name).symlink_to(path)
    return folder


def demonstrate(environment: Environment, requirement: str | Path) -> str:
    environment.output("pip", "install", "--quiet", "--no-compile", requirement)
    home = environment.output("python", "-c", "import burnish; print(burnish.__file__)")
    summary = json.loads(environment.output("burnish", "demo", "--out", "run", "--json"))
    facts = {
        "burnish comes from the new environment": Path(home).resolve().is_relative_to(environment.folder),
        "the release is verified": summary["verified"],
        "there is a report": (environment.folder / "run" / "report.html").is_file(),
    }
    if untrue := [fact for fact, holds in facts.items() if not holds]:
        raise SystemExit(f"FAILED: it is not so that {' or that '.join(untrue)}.")
    before, after = (summary[when][summary["metric"]] for when in ("before", "after"))
    return f"{summary['metric']} {before:.1f} to {after:.1f}, release verified"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--borrow", action="store_true", help="use this interpreter's torch, and install the rest")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory(prefix="burnish-install-") as name:
        scratch, url = Path(name).resolve(), f"git+{CHECKOUT.as_uri()}"
        borrowed = borrowed_torch(scratch / "borrowed") if args.borrow else None
        first, second = (Environment(scratch / kind, borrowed) for kind in ("wheel", "git"))
        first.output("pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", scratch / "dist", url)
        (wheel,) = (scratch / "dist").glob("*.whl")
        results = {wheel.name: demonstrate(first, wheel), url: demonstrate(second, url)}
    for source, result in results.items():
        print(f"Installed from {source}: {result}")


if __name__ == "__main__":
    main()
