"""`genloop convert`"""

import argparse

from genloop.loading.sources import convert


def execute(args: argparse.Namespace) -> None:
    print(convert(args.source, args.output, precision=args.precision, device=args.device))
