"""RoBERTa, XLM-RoBERTa and CamemBERT: BERT whose positions start after the padding token's id."""

from elinvar.model.encoder import Encoder
from elinvar.model.families import bert
from elinvar.model.families.family import Family
from elinvar.model.settings import Settings

HEAD_NAMES = {"score.dense": "classifier.dense", "score": "classifier.out_proj"}


def build(settings: Settings) -> Encoder:
    padding = 0 if settings.get("pad_token_id") == 0 else settings.size("pad_token_id", 1)
    return bert.build(settings, bert.NAMES | HEAD_NAMES, first_position=padding + 1)


FAMILIES = dict.fromkeys(("xlm-roberta", "roberta", "camembert"), Family(build, left_out=bert.left_out))
