"""From a user's files to batches: `documents` reads text, `corpus` keeps its tokens, and `batches` orders them."""
