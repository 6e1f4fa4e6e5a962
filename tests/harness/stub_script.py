"""Writes a run directory as a training script does, without importing torch.

Each start appends its process id to the file `starts`. With --block, it runs until the file `unblock` exists.
"""

import argparse
import json
import os
import signal
import sys
import time
from pathlib import Path

FORMAT_VERSION = 2

parser = argparse.ArgumentParser()
for flag in ("--env-id", "--seed", "--threads", "--note", "--env-wrappers", "--maze-file"):
    parser.add_argument(flag)
for flag in ("--resume", "--fail", "--block"):
    parser.add_argument(flag, action="store_true")
parser.add_argument("--total-timesteps", type=int)
parser.add_argument("--run-dir")
args = parser.parse_args()
if args.fail:
    sys.exit("This arm is broken.")
run_directory = Path(args.run_dir)
run_directory.mkdir(exist_ok=True)
config = vars(args) | {"format_version": FORMAT_VERSION, "wandb_group": os.environ.get("WANDB_RUN_GROUP")}
(run_directory / "config.json").write_text(json.dumps(config))
(run_directory / "episodes.csv").write_text("step,seconds,return,length\n1,1,1,1\n")


def write_summary(steps):
    summary = {"steps": steps, "seconds": 1, "finished": steps == args.total_timesteps}
    (run_directory / "summary.json").write_text(json.dumps(summary))


def handle_sigterm(number, frame):
    write_summary(1)
    sys.exit(128 + number)


signal.signal(signal.SIGTERM, handle_sigterm)
with open("starts", "a") as starts:
    print(os.getpid(), file=starts)
deadline = time.monotonic() + 60
while args.block and not Path("unblock").exists() and time.monotonic() < deadline:
    time.sleep(0.02)
write_summary(args.total_timesteps)
