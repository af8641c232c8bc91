"""What a layout is: two functions, one that picks files by their names and one that reads the configs."""

import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from genloop.converter.forms import Precision, precision_for
from genloop.errors import ModelError
from genloop.loading.configs import ModelConfigs
from genloop.manifest import Manifest

Files = Collection[str]  # paths within a folder, with forward slashes
Graphs = dict[str, str]  # some of them, by role

_log = logging.getLogger("genloop")


@dataclass(frozen=True)
class ExportQuery:
    """What the user asks for, of a folder that may hold several exports."""

    device: str = "cpu"
    precision: Precision = None
    graph: str | None = None  # the file that the user named, which then is the decoder

    @property
    def decoder_precision(self) -> str | None:
        return precision_for(self.precision, "decoder")

    def file_for(self, role: str, offered: Mapping[str, str]) -> str:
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


@dataclass(frozen=True)
class Layout:
    # The graphs to use, judging by file names alone, or None if the folder is not in this layout.
    pick: Callable[[Files, ExportQuery], Graphs | None]
    # Their manifest. It opens no graph.
    read: Callable[[ModelConfigs, Graphs], Manifest]
