"""The models that write unless another is named."""

SHIPPED = "shipped"  # Our adapter on facebook/bart-base. A folder of that name is "./shipped".
TOPICAL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def default_model(about: str | None = None) -> str:
    """The name to give `Lyricist.from_pretrained`. A topic needs an instruction-tuned model."""
    return TOPICAL if about and about.strip() else SHIPPED
