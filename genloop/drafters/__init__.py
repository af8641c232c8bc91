"""The built-in drafters. A new one is a class as decoding/drafts.py describes, listed in genloop/__init__.py.

Each follows the history that it is shown, so a rewind or fork needs no notice. The generation checks the drafts.
"""

from genloop.drafters.draft_model import DraftModel
from genloop.drafters.lookup import PromptLookup
from genloop.drafters.suffix import SuffixDrafter

__all__ = ["DraftModel", "PromptLookup", "SuffixDrafter"]
