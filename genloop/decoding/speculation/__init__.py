"""A generation's dealings with its drafter: checking drafts, cutting them to what pays, and accepting their tokens."""

from genloop.decoding.drafts import Drafter

__all__ = ["Drafter"]
