"""A generation's dealings with its drafter: checking drafts, cutting them to what pays, and accepting their tokens."""
