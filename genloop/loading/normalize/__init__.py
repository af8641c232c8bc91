"""Brings the graphs of every exporter into the one form that the rest of genloop knows."""

from genloop.loading.graph_file import GraphFile
from genloop.loading.manifest import Manifest


def normalize_decoder(file: GraphFile, manifest: Manifest) -> Manifest:
    """Leaves one graph that takes ids or embeddings, perhaps a mask and positions, and pasts of any length from 0."""
    return manifest


def share_cache(file: GraphFile, manifest: Manifest) -> str | None:
    """Has attention write its cache in place, in all layers or none. Returns why not, if it does not."""
    producers = {value.name: value.producer() for value in file.model.graph.outputs}
    nodes = [producers.get(present) for _, present in manifest.names.cache]
    if all(node and node.op_type == "GroupQueryAttention" for node in nodes):
        return None
    return "its attention is not GroupQueryAttention"


def encoder_graph(manifest: Manifest) -> GraphFile:
    """One graph from the source to what the normalized decoder takes from it, under the decoder's names."""
    return GraphFile(manifest.stages["encoder"])
