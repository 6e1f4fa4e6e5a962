"""The `migrate` command."""

from .options import MigrateOptions as Options
from .process import prepare_process
lazy from .migration import migrate_with_options

__all__ = ["Options", "main"]


def main(options: Options) -> None:
    with prepare_process(options.run_directory):
        print(migrate_with_options(options))
