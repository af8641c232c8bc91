"""`genloop convert`: writes a checkpoint as an ONNX folder, and prints its path."""

import argparse

from genloop.loading.sources import convert


def execute(args: argparse.Namespace) -> None:
    options = {name: getattr(args, name) for name in ("precision", "device", "revision", "subfolder")}
    print(convert(args.source, args.output, **options))
