from rankwise.hf.models import for_next_tokens  # noqa: F401
