"""The figures that an experiment can show. docs/experiments.md defines them."""

METRICS = {
    "forgetting_score": "Forgetting score",
    "accuracy": "Accuracy",
    "retain_accuracy": "Retain accuracy",
    "f1": "F1",
    "forget_accuracy": "Forget accuracy",
    "marker_success": "Marker success",
    "marked_accuracy": "True label if marked",
    "class_recall": "Class recall",
    "original_head": "With original head",
    "probe": "Linear probe",
    "refreshed": "After a refresh",
    "mia_rate": "MIA rate",
    "membership_auc": "Membership AUC",
    "difference_auc": "Difference attack AUC",
    "loss_distance": "Loss distance",
    "seconds": "Seconds",
    "attention": "Grad-CAM",
}
USUAL = [
    *("forgetting_score", "accuracy", "f1", "marker_success", "class_recall"),
    *("forget_accuracy", "loss_distance", "seconds"),
]
