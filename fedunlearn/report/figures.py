"""Puts the current model's figures in words and rows, for the terminal and the report."""

from fedunlearn.federation.status import is_no_better_than_constant
from fedunlearn.formatting import counted, percent
from fedunlearn.store.state import State


def describe_progress(state: State) -> str:
    if not state.settings.is_ridge:
        return f"at round {state.round}"
    sites = sum(bool(own.file) for own in state.uploads.values())
    return f"solved from the sums of {counted(sites, 'site')}"


def describe_score(state: State) -> list[str]:
    """Return the current model's test figures as sentences."""
    if not (score := state.score):
        return []
    figures = [f"Test accuracy {percent(score.accuracy)}"]
    if score.majority_class:
        figures[0] += f" (the commonest class has {percent(score.majority_share)})"
    figures += [f"balanced accuracy {percent(score.balanced_accuracy)}"]
    figures += [] if score.auc is None else [f"AUC {percent(score.auc)}"]
    figures += (
        [] if score.marker_success is None else [f"marker success {percent(score.marker_success)}"]
    )
    retired = [state.classes[label] for label in state.retired]
    recalls = (
        f"{name} ({percent(share)})" for name, share in score.recall.items() if name not in retired
    )
    lines = [f"{', '.join(figures)}.", f"Recall: {', '.join(recalls)}."]
    if retired:
        lines.append(f"These figures leave out the retired classes: {', '.join(retired)}.")
    if is_no_better_than_constant(score):
        lines.append(
            "Allowing for chance, the model is no more accurate than always answering "
            f'"{score.majority_class}".'
        )
    return lines


def site_score_rows(state: State) -> list[list[str]]:
    """Return a table, with its header, of the figures on the sites' own held-out images."""
    rows = [
        [
            client,
            split,
            f"{own.records:,}",
            *map(percent, [own.accuracy, own.balanced_accuracy, own.auc]),
        ]
        for client, splits in state.site_scores.items()
        for split, own in splits.items()
    ]
    return rows and [["Site", "Split", "Images", "Accuracy", "Balanced", "AUC"], *rows]
