"""The ways in which tools lay out a model's folder. A layout is a module with two functions, and a line below."""

from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Protocol

from genloop.converter.forms import precision_for
from genloop.errors import ModelError
from genloop.loading.layouts import genai, lone, mobius, onnx_asr, optimum, sherpa_onnx, transformers_js
from genloop.loading.layouts.variants import model_name, no_variant, pick_variant, rivals
from genloop.loading.layouts.wanted import Files, Graphs, Wanted
from genloop.manifest import Manifest


class Layout(Protocol):
    def pick(self, files: Files, wanted: Wanted) -> Graphs | None:
        """The graphs to use, judging by names alone, or None if the folder is not in this layout."""

    def read(self, folder: Path, graphs: Graphs) -> Manifest:
        """Reads the configs, and opens no graph."""


LAYOUTS: tuple[Layout, ...] = (  # the first that picks anything is used
    mobius,
    genai,
    sherpa_onnx,
    onnx_asr,
    transformers_js,
    optimum,
    lone,
)


@dataclass(frozen=True)
class Export:
    layout: Layout
    folder: str  # within the one that was listed
    graphs: Graphs  # within `folder`

    def read(self, root: Path) -> Manifest:
        return self.layout.read(root / self.folder, self.graphs)

    def within(self, parent: str) -> "Export":
        """The same export, seen from above the folder that was listed."""
        return replace(self, folder=PurePosixPath(parent, self.folder).as_posix())


def choose(source: object, files: Files, wanted: Wanted, layouts: tuple[Layout, ...] = LAYOUTS) -> Export | None:
    """The export at the top of `files`, or else in the subfolder whose name fits best. None if there is no export."""
    paths = map(PurePosixPath, files)
    configured = {path.parent.as_posix() for path in paths if path.name in ("genai_config.json", "config.json")}
    listings = {".": files}
    for folder in sorted(configured - {"."}) if wanted.graph is None else ():
        listings[folder] = [name.removeprefix(f"{folder}/") for name in files if name.startswith(f"{folder}/")]
    folders = [folder for folder, inside in listings.items() if any(each.pick(inside, Wanted()) for each in layouts)]
    if "." in folders:  # the model that was named, so only its own variants may stand in for it
        listings = {folder: inside for folder, inside in listings.items() if not model_name(folder)}
    export = _first(source, listings, wanted, layouts)
    if export is None or export.folder == ".":
        return export
    others = [folder for folder in folders if folder != "." and folder in listings]
    if tied := rivals(export.folder, others, wanted.device, precision_for(wanted.precision, "decoder")):
        names = ", ".join(sorted([export.folder, *tied]))
        raise ModelError(f"{source} holds several models: {names}. Pass one of them as subfolder=.")
    return export


def _first(source: object, listings: dict[str, Files], wanted: Wanted, layouts: tuple[Layout, ...]) -> Export | None:
    """`listings` has each folder's files. A layout that lacks what is wanted gives way to the next."""
    refusal, precision = None, precision_for(wanted.precision, "decoder")
    for layout in layouts:
        found = [folder for folder, inside in listings.items() if layout.pick(inside, Wanted(graph=wanted.graph))]
        variant = "." if "." in found else pick_variant(found, wanted.device, precision)
        try:
            if variant is not None:
                return Export(layout, variant, layout.pick(listings[variant], wanted) or {})
            if found:
                raise no_variant(source, found, wanted.device, precision)
        except ModelError as error:
            refusal = refusal or error
        listings = {folder: inside for folder, inside in listings.items() if folder not in found}
    if refusal:
        raise refusal
    return None
