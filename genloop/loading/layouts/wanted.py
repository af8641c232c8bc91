"""What a layout's `pick` is asked, and what it answers."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from genloop.converter.forms import Precision, precision_for
from genloop.errors import ModelError

Files = Collection[str]  # paths within a folder, with forward slashes
Graphs = dict[str, str]  # some of them, by role

_log = logging.getLogger("genloop")


@dataclass(frozen=True)
class Wanted:
    device: str = "cpu"
    precision: Precision = None
    graph: str | None = None  # the file that the user named, which then is the decoder

    def variant(self, role: str, offered: Mapping[str, str]) -> str:
        """The file for that role. `offered` has them by precision, the default first.

        A precision for the whole model binds only the decoder, as many exports keep the other stages in floats.
        """
        precision = precision_for(self.precision, role)
        if precision is not None and precision in offered:
            return offered[precision]
        default, file = next(iter(offered.items()))
        if precision is not None:
            if role == "decoder" or isinstance(self.precision, Mapping):
                raise ModelError(
                    f"The export has no {precision} {role}. It has: {', '.join(offered.values())}. "
                    f"Choose the precision {' or '.join(offered)}, or pass one of those files."
                )
            _log.info("The export has no %s %s, so that stage is kept in %s.", precision, role, default)
        return file
