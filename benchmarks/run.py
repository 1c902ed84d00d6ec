"""Time hf_ts beside its peers, with the same threads and inputs: `python benchmarks/run.py [NAME ...]`."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import timing

SCRIPTS = {path.stem.removesuffix("_speed"): path for path in sorted(Path(__file__).parent.glob("*_speed.py"))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of: {', '.join(SCRIPTS)} (default: all)")
    parser.add_argument("--threads", type=int, default=timing.THREADS)
    parser.add_argument("--smoke", action="store_true", help="tiny sizes, to check that the scripts run")
    options = parser.parse_args()
    if unknown := set(options.names) - set(SCRIPTS):
        parser.error(f"there is no benchmark {', '.join(sorted(unknown))}; choose from {', '.join(SCRIPTS)}")
    timing.THREADS = options.threads
    os.environ |= {"BENCH_THREADS": str(options.threads), "BENCH_SMOKE": "1" if options.smoke else ""}
    print(
        timing.describe_hardware() + ("\nSmoke run: these timings are not representative." if options.smoke else ""),
        flush=True,
    )
    failed = [name for name in options.names or SCRIPTS if subprocess.call([sys.executable, SCRIPTS[name]])]
    if failed:
        raise SystemExit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
