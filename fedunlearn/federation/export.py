"""Writes the current model in a form that plain torchvision loads."""

from pathlib import Path

from fedunlearn.errors import BadInput
from fedunlearn.store.events import Exported
from fedunlearn.store.federation import Federation


def export_model(federation: Federation, file: Path, *, force: bool = False) -> None:
    """Write the current model for torchvision, signed. The caller holds the federation's lock."""
    state = federation.state
    check_target(file, ".safetensors")
    if file.parent.resolve() in [store.directory.resolve() for store, _ in federation.kept_files()]:
        raise BadInput(f"{file.parent} is for the federation's own models; export elsewhere.")
    if state.model is None:
        raise BadInput("No round has been trained yet, so there is no model to export.")
    still_open = [request.id for request in state.open_requests]
    if still_open and not force:
        raise BadInput(
            f"Request {still_open[0]} is open, so the model may still hold its data. "
            "Serve it first, or pass --force."
        )

    from fedunlearn.models.classifier import Classifier
    from fedunlearn.models.hardware import Hardware
    from fedunlearn.models.weights_file import write_model

    model = Classifier.build(state.model_spec, Hardware())
    model.load(federation.checkpoints.load(state.model))
    federation.reconcile()
    # Recorded first: a receipt may list an export that failed, but must never miss one.
    federation.record(Exported(file=file.name, model=state.model.sha256))
    write_model(
        file,
        model,
        state.model_spec,
        state.classes,
        sign=federation.signer.sign_export,
        retired_classes=[state.classes[label] for label in state.retired],
        round=state.round,
        open_requests=still_open,
        outstanding_requests=[request.id for request in state.outstanding],
        ledger_head=federation.head.hash,
    )


def check_target(file: Path, suffix: str) -> None:
    if file.suffix != suffix:
        raise BadInput(f"{file} must end in {suffix}.")
    if not file.parent.is_dir() or file.is_dir():
        raise BadInput(f"Cannot write {file}: it must be a file in a folder that exists.")
