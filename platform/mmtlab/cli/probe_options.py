"""Converts the parsed data options of `probe` and `evaluate`."""

from argparse import Namespace

from mmtlab.api.probe_files import ProbeFiles


def parse_probe_files(options: Namespace) -> ProbeFiles:
    overrides = {}
    if options.set:
        from mmtlab.cli.overrides import parse_overrides  # it imports every study setting

        overrides = parse_overrides(options)
    return ProbeFiles(
        data=options.data,
        split=getattr(options, "split", None),
        overrides=overrides,
        input=options.input,
        references=options.ref or (),
        image_list=options.image_list,
        images=options.images or (),
        features=options.features,
        categories=options.categories,
        missing_images=options.missing_images or "stop",
        contrastive=options.contrastive,
        lexical=options.lexical,
    )
