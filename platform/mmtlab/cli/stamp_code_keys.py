"""Updates `storage/code_keys.json` after an edit to mmtlab's source. Run by `make code-keys`."""

import argparse
from collections.abc import Sequence

from mmtlab.models.variant_keys import compute_variant_digests
from mmtlab.storage.code_keys import (
    SOURCE_PATTERNS,
    compute_pattern_digest,
    find_stale_components,
    write_code_keys,
)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "changed",
        nargs="*",
        help="the edited components whose results change, or `none` or `all` of them. "
        "With no argument, only check the record",
    )
    changed = parser.parse_args(arguments).changed
    digests = {name: compute_pattern_digest(x) for name, x in SOURCE_PATTERNS.items()}
    digests |= compute_variant_digests()
    stale = find_stale_components(digests)
    if not changed:
        if stale:
            parser.exit(
                1,
                f"code_keys.json is stale for: {' '.join(stale)}\n"
                "If the edits change no result, run `make code-keys CHANGED=none`. Otherwise set "
                "CHANGED to the components whose results change, or to `all`.\n",
            )
        return
    changed = {("none",): [], ("all",): stale}.get(tuple(changed), changed)
    if unedited := sorted(set(changed) - set(stale)):
        parser.error(f"{unedited} are not among the edited components, which are {stale}.")
    write_code_keys(digests, changed)
    for component in stale:
        print(f"{component}: {'new key' if component in changed else 'stamped'}")


if __name__ == "__main__":
    main()
