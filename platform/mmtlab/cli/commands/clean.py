"""`mmtlab clean`."""

from argparse import Namespace

from mmtlab.api.outputs import clean_output_directory, find_output_directory
from mmtlab.outputs.directory import OutputDirectory
from mmtlab.storage import get_host_cache, list_files


def run_command(options: Namespace) -> None:
    directory = find_output_directory(options.directory or options.out, options.history)
    usage = clean_output_directory(directory, options.history, options.dry_run)
    print(f"{directory}\n{'':14}{'used':>12}{'not needed' if options.dry_run else 'removed':>12}")
    rows = [(name, size, usage.reclaimable_sizes[name]) for name, size in usage.sizes.most_common()]
    for name, *sizes in (*rows, ("total", usage.sizes.total(), usage.reclaimable_sizes.total())):
        print(f"{name:14}" + "".join(f"{size / 1e6:9,.1f} MB" for size in sizes))
    if usage.sizes[OutputDirectory(directory).history_directory.name] and not options.history:
        print("--history also removes the earlier results and bundles, and superseded final runs.")
    if not usage.is_finished:
        print("Its latest command has not finished, so all of its work counts as needed.")
    cache = get_host_cache()
    cache_bytes = sum(entry.size for entry in list_files(cache))
    print(
        f"The cache that output directories share, {cache}, has {cache_bytes / 1e6:,.1f} MB more."
    )
