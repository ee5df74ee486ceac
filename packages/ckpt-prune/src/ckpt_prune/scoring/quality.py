"""How close a cut model is to the whole one."""

from dataclasses import asdict, dataclass


@dataclass(frozen=True)
class Quality:
    """Figures on held-out rows. A language model has the first three, an encoder the last."""

    perplexity: float | None = None
    kl: float | None = None
    top1: float | None = None
    cosine: float | None = None

    @property
    def harm(self) -> float:
        """The figure that cuts are ranked by. KL is far less noisy than perplexity on few rows."""
        return self.kl if self.kl is not None else 1 - (self.cosine or 0.0)

    def improves_on(self, other: "Quality") -> bool:
        """Say whether this is closer to the whole model without predicting the text worse."""
        return self.harm < other.harm and (self.perplexity or 0) <= (other.perplexity or 0)

    def to_dict(self) -> dict[str, float]:
        """Return the figures that apply."""
        return {name: value for name, value in asdict(self).items() if value is not None}
