"""The ways in which tools lay out a model's folder. To add one, write a `Layout` and list it in LAYOUTS."""

from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from genloop.errors import ModelError
from genloop.loading.configs import CONFIG, GENAI_CONFIG, IMAGE_CONFIGS, WHISPER_CONFIGS, ModelConfigs
from genloop.loading.layouts.frames import ONNX_ASR, SHERPA_ONNX
from genloop.loading.layouts.genai import GENAI, MOBIUS
from genloop.loading.layouts.layout import ExportQuery, Files, Graphs, Layout
from genloop.loading.layouts.optimum import LONE_GRAPH, OPTIMUM, TRANSFORMERS_JS
from genloop.loading.layouts.variants import model_name, no_variant, pick_variant, rivals
from genloop.loading.omissions import refuse_omissions
from genloop.loading.ropes import with_stated_ropes
from genloop.loading.windows import with_stated_windows
from genloop.manifest import Manifest

# The first that picks anything is used.
LAYOUTS = (MOBIUS, GENAI, SHERPA_ONNX, ONNX_ASR, TRANSFORMERS_JS, OPTIMUM, LONE_GRAPH)


@dataclass(frozen=True)
class Export:
    """The graphs of one model in one precision."""

    layout: Layout
    folder: str  # within the one that was listed
    graphs: Graphs  # within `folder`

    def read(self, root: ModelConfigs) -> Manifest:
        """`root` has the configs of the folder that was listed."""
        configs = root.at(root.folder / self.folder)
        manifest = self.layout.read(configs, self.graphs)
        if manifest.decodes_frames:
            return manifest
        configs = configs.at(manifest.folder)
        refuse_omissions(manifest, configs)
        manifest = with_stated_windows(manifest, configs)
        manifest = with_stated_ropes(manifest, configs)
        return _with_media_configs(manifest, configs)

    def within(self, parent: str) -> "Export":
        """The same export, seen from above the folder that was listed."""
        return replace(self, folder=PurePosixPath(parent, self.folder).as_posix())


def choose(source: object, files: Files, query: ExportQuery, layouts: tuple[Layout, ...] = LAYOUTS) -> Export | None:
    """The export at the top of `files`, or else in the subfolder whose name fits best. None if there is no export."""
    listings = {".": files}
    if query.graph is None:
        listings |= _configured_subfolders(files)
    with_exports = [
        folder for folder, inside in listings.items() if any(layout.pick(inside, ExportQuery()) for layout in layouts)
    ]
    if "." in with_exports:  # this is the model that was named, so only its own variants may stand in for it
        listings = {folder: inside for folder, inside in listings.items() if not model_name(folder)}
    export = _first_match(source, listings, query, layouts)
    if export is None or export.folder == ".":
        return export
    others = [folder for folder in with_exports if folder != "." and folder in listings]
    if tied := rivals(export.folder, others, query.device, query.decoder_precision):
        names = ", ".join(sorted([export.folder, *tied]))
        raise ModelError(f"{source} holds several models: {names}. Pass one of them as subfolder=.")
    return export


def _with_media_configs(manifest: Manifest, configs: ModelConfigs) -> Manifest:
    """Adds the configs that vision/ and speech/ use, since the folder may be gone by the time they need them."""
    if "vision" in manifest.stages:
        return replace(manifest, media_configs={name: configs.file(name) for name in IMAGE_CONFIGS})
    if manifest.family == "whisper":
        return replace(manifest, media_configs={name: configs.file(name) for name in WHISPER_CONFIGS})
    return manifest


def _configured_subfolders(files: Files) -> dict[str, Files]:
    """The files of each subfolder that has a config."""
    paths = map(PurePosixPath, files)
    folders = {path.parent.as_posix() for path in paths if path.name in (GENAI_CONFIG, CONFIG)}
    return {
        folder: [name.removeprefix(f"{folder}/") for name in files if name.startswith(f"{folder}/")]
        for folder in sorted(folders - {"."})
    }


def _first_match(
    source: object, listings: dict[str, Files], query: ExportQuery, layouts: tuple[Layout, ...]
) -> Export | None:
    """`listings` has each folder's files. A layout that lacks the device or the precision gives way to the next."""
    first_refusal = None
    precision = query.decoder_precision
    any_variant = ExportQuery(graph=query.graph)
    for layout in layouts:
        found = [folder for folder, inside in listings.items() if layout.pick(inside, any_variant)]
        variant = "." if "." in found else pick_variant(found, query.device, precision)
        try:
            if variant is not None:
                return Export(layout, variant, layout.pick(listings[variant], query) or {})
            if found:
                raise no_variant(source, found, query.device, precision)
        except ModelError as error:
            first_refusal = first_refusal or error
        listings = {folder: inside for folder, inside in listings.items() if folder not in found}
    if first_refusal:
        raise first_refusal
    return None
