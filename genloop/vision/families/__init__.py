"""One processor for each family of models, by the config's model type."""

from genloop.vision.families.base import Family
from genloop.vision.families.idefics import Idefics
from genloop.vision.families.idefics3 import Idefics3
from genloop.vision.families.llava import Llava
from genloop.vision.families.phi3v import Phi3Vision

FAMILIES: dict[str, type[Family]] = {
    "idefics": Idefics,
    "idefics3": Idefics3,
    "smolvlm": Idefics3,
    "llava": Llava,
    "phi3v": Phi3Vision,
    "phi3_v": Phi3Vision,
}
