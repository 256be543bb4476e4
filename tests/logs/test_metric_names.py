import pytest

from autotune.logs import named_mode, shown_mode

LOWER = "val_mape smape eer nme epe abs_rel hd95 top1_error dice_loss valLoss fid_score eval_wer ppl mse logloss"
HIGHER = "apple_iou transferred_acc Acc@1 Top_1_Accuracy mAP50-95 coco/bbox_mAP hmean rougeL eval_f1 r2 AP50"


@pytest.mark.parametrize(
    ("names", "mode"), [(LOWER, "min"), (HIGHER, "max"), ("quality topic mapping terrain neg_mse", None)]
)
def test_a_name_gives_its_direction_by_whole_words(names, mode):
    assert {name: named_mode(name) for name in names.split()} == dict.fromkeys(names.split(), mode)


@pytest.mark.parametrize(
    ("name", "values", "mode"),
    [
        ("quality", [17.4, 12.7, 11.0, 10.0], "min"),
        ("quality", [0.97, 0.98, float("nan"), 0.985], "max"),
        ("score", [17.4, 12.7, 13.0, 10.0], "min"),
        ("val_loss", [-9.0, -5.0, -4.0], "max"),
        ("quality", [5.0, 5.3, 4.8, 5.2, 4.9, 5.1], None),
        ("quality", [5.0], None),
        ("val_mae", [10, 8, 7, 9, 12, 15], None),
        ("eval_loss", [0.35, 0.38, 0.45], None),
        ("top1", [76.1, 75.9, 75.8], None),
    ],
)
def test_a_series_shows_a_direction_unless_it_wanders_overfits_or_only_slips(name, values, mode):
    assert shown_mode(name, values) == mode
