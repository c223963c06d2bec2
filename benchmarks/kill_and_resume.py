"""Kills examples/train_resumable.py at random moments, and compares its final weights.

    python benchmarks/kill_and_resume.py [--kills 20] [--seed 0]

Each run gets SIGKILL a random time after it reports a random step, so kills fall among steps and
within saves. It exits with status 1 unless the weights equal those of an unbroken run.
"""

import argparse
import os
import pathlib
import random
import re
import subprocess
import sys
import tempfile
import time

EXAMPLE = pathlib.Path(__file__).parents[1] / "examples" / "train_resumable.py"
SAVE_EVERY = 13
LONGEST_DELAY_SECONDS = 0.15


def train(folder: str, epochs: int, kill: tuple[int, float] | None = None) -> str:
    """The example's output. `kill` is a step, and a delay after it."""
    command = [sys.executable, EXAMPLE, folder, f"--epochs={epochs}", f"--save-every={SAVE_EVERY}"]
    env = {"JAX_NUM_CPU_DEVICES": "2", **os.environ}
    output = ""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as process:
        for line in process.stdout:
            output += line
            if kill and line.startswith("step") and number(line) >= kill[0]:
                time.sleep(kill[1])
                process.kill()
                break
    if process.returncode != (-9 if kill else 0):
        sys.exit(f"The example ended with status {process.returncode}:\n{output}")
    return output


def number(text: str, before: str = "step") -> int:
    return int(re.search(rf"{before} (\d+)", text)[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng = random.Random(args.seed)
    with tempfile.TemporaryDirectory() as whole, tempfile.TemporaryDirectory() as broken:
        unbroken = train(whole, args.epochs)
        # The last kill must come well before the end.
        steps = sorted(rng.sample(range(number(unbroken, "of") * 3 // 4), args.kills))
        kills = [(step, rng.uniform(0, LONGEST_DELAY_SECONDS)) for step in steps]
        outputs = [train(broken, args.epochs, kill) for kill in [*kills, None]]
    print(f"{args.kills} kills; resumed after steps {[*map(number, outputs[1:])]}")
    expected, found = (output.split()[-1] for output in (unbroken, outputs[-1]))
    print(f"unbroken: {expected}\nkilled:   {found}")
    sys.exit(expected != found)


if __name__ == "__main__":
    main()
