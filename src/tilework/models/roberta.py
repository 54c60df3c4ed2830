"""RoBERTa and XLM-R: BERT, with positions that start after the padding token's id."""

from typing import Annotated

import msgspec

import tilework.tensor as tw
from tilework.models import bert
from tilework.models.base import Count
from tilework.models.encoder import Texts
from tilework.tensor import Tensor


class Config(bert.Config, kw_only=True):
    vocab_size: Count = 50265
    pad_token_id: Annotated[int, msgspec.Meta(ge=0)] = 1


def positions_after(padding: int, texts: Texts) -> Tensor:
    """A text may spell the padding token out. That gets position `padding`, and is not counted."""
    is_counted = texts.tokens != padding
    counts = tw.cumulative_sum(is_counted.astype(tw.int32), dtype=tw.int32, include_initial=True)
    own_start = tw.arange(texts.tokens.shape[0], dtype=tw.int32) - texts.places
    return tw.where(is_counted, counts[1:] - tw.take(counts, own_start), 0) + padding


class Roberta(bert.Bert):
    model_types = ("roberta", "xlm-roberta")
    config_type = Config
    prefix = "roberta"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.padding = config.pad_token_id
        self.context -= self.padding + 1

    def positions(self, texts: Texts) -> Tensor:
        return positions_after(self.padding, texts)
