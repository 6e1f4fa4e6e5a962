"""The process of one run. It holds the lock itself, so the run stays locked even if the harness is killed."""

import json
import re
import signal
import sys

from ..files import UserError, read_json
from ..provenance import describe_hardware, get_commit
from ..scripts import TOP_LEVEL_SCRIPTS, get_script_file, get_script_name, is_bundled_script, run_script
from .environment_hash import compute_environment_hash
from .flags import get_flag_values
from .job import Attempt, Job, read_job
from .resume import check_same_experiment, get_saved_attempts, get_saved_step, is_complete, lock_run
lazy from ..evaluate.migration import migrate_run

LOCK_TIMEOUT_SECONDS = 1  # another harness holds the lock briefly while it writes the record


def read_format_version(script: str) -> int:
    """The run format that a bundled script writes. Importing the script here would execute it twice."""
    if get_script_name(script) not in TOP_LEVEL_SCRIPTS:
        script = "a3c_tcmemory"  # baselines and ablations use the top-level scripts' run directory code
    source = get_script_file(script).read_text(encoding="utf-8")
    return int(re.findall(r"^FORMAT_VERSION = (\d+)", source, re.MULTILINE)[0])


def needs_migration(job: Job) -> bool:
    if not (job.has_started() and is_bundled_script(job.script)):
        return False
    return read_json(job.run_directory / "config.json").get("format_version", 1) < read_format_version(job.script)


def get_migration_flags(job: Job) -> list[str]:
    """A migration may add a wrapper that restores the old observations. Every later resume must pass it."""
    if not job.has_started() or not is_bundled_script(job.script) or get_flag_values(job.flags, "env-wrappers"):
        return []
    wrappers = read_json(job.run_directory / "config.json").get("env_wrappers")
    return ["--env-wrappers", *wrappers] if wrappers else []


def check_unchanged_since_launch(job: Job) -> None:
    """A job may wait in a queue for hours, during which the user can edit the environment or launch other flags."""
    if compute_environment_hash(job.script, job.flags) != job.environment_hash:
        raise UserError("The environment's code or files have changed since the launch. Repeat the command.")
    if job.record_path.exists():
        check_same_experiment(job, read_job(job.record_path))


def has_used_gpu() -> bool:
    """The flags cannot tell: a preset may select a GPU without --cuda, and --cuda may find none."""
    return "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized()


def run_job(job: Job) -> None:
    """The caller holds the run's lock."""
    check_unchanged_since_launch(job)
    if needs_migration(job):
        migrate_run(job.run_directory)
    attempt = Attempt(
        step=get_saved_step(job),
        commit=get_commit(get_script_file(job.script)),
        script_hash=job.compute_script_hash(),
        hardware=describe_hardware(cuda="--cuda" in job.flags),
        environment_hash=job.environment_hash,
    )
    job.attempts = [*get_saved_attempts(job), attempt]
    job.save_record()
    try:
        run_script(job.script, [*job.build_argv(), *get_migration_flags(job), "--run-dir", job.run_dir, "--resume"])
    except SystemExit as script_exit:
        if script_exit.code:
            raise
    finally:
        attempt["hardware"] = describe_hardware(cuda=has_used_gpu())
        job.save_record()
    if not job.read_summary().get("finished"):
        raise UserError(f"The script exited, but {job.run_directory / 'summary.json'} does not say that it finished.")
    job.completed = job.compute_fingerprint(attempt["script_hash"])
    job.save_record()


def main() -> None:
    if sys.platform != "win32":  # Slurm's timeout warning reaches every process, but only submitit should handle it
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    job = Job.model_validate(json.loads(sys.argv[1]))
    try:
        with lock_run(job, LOCK_TIMEOUT_SECONDS):
            if not is_complete(job):
                run_job(job)
    except UserError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
