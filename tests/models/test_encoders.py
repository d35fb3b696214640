"""Encoders lose their padding too."""

import pytest
from jobs import Job, bare, batch_shapes, padded, winner
from transformers import AutoModelForMaskedLM, AutoModelForMultipleChoice, AutoModelForSequenceClassification

NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
TOKENS = {"bos_token_id": 1, "eos_token_id": 2, "cls_token_id": 1, "sep_token_id": 2}
SHAPES = {
    "bert": NO_DROPOUT,
    "roberta": NO_DROPOUT | {"max_position_embeddings": 400},
    "distilbert": {"dropout": 0.0, "attention_dropout": 0.0, "seq_classif_dropout": 0.0, "hidden_dim": 48},
    "modernbert": TOKENS | {"local_attention": 16},
}


def classified(rows):
    batch = padded(rows)
    return batch | {"labels": batch["input_ids"][:, 0] % 2}


@pytest.mark.newest
@pytest.mark.parametrize("model_type", SHAPES)
@pytest.mark.parametrize(
    ("auto", "collator"), [(AutoModelForSequenceClassification, classified), (AutoModelForMaskedLM, padded)]
)
def test_it_trains_the_same_on_one_row(model_type, auto, collator, tmp_path):
    job = Job(
        lambda: bare(model_type, auto, **SHAPES[model_type]), collator=collator, arguments={"learning_rate": 0.01}
    )
    with batch_shapes() as shapes:
        ours, stock = job.compare(tmp_path, winner(), tolerance=1e-3)
    assert ours.applied.left_out.keys() <= {"fusion"}, ours.applied.left_out
    assert {rows for rows, _ in shapes[-3:]} == {1}
    assert ours.model.config.to_dict() == stock.model.config.to_dict()


@pytest.mark.newest
def test_so_does_a_model_that_chooses_among_several_texts(tmp_path):
    def choices(rows):
        batch = padded([*rows, *reversed(rows)])
        texts = {key: batch[key].unflatten(0, (len(rows), 2)) for key in ("input_ids", "attention_mask")}
        return texts | {"labels": texts["input_ids"][:, 0, 0] % 2}

    job = Job(lambda: bare("bert", AutoModelForMultipleChoice, **NO_DROPOUT), collator=choices)
    ours, _ = job.compare(tmp_path, winner(), tolerance=1e-3)
    assert "batching" not in ours.applied.left_out
