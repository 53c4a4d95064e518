"""Finds the file that `model.weights` names: one on this machine, or a model hub's."""

import os
from contextlib import suppress
from pathlib import Path

from fedunlearn.errors import BadInput, one_line

HUB_FILE = "model.safetensors"
QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_VERBOSITY": "error"}


def weights_path(weights: str) -> Path:
    """Return the setting's file. The hub is asked only for a name that its cache does not have."""
    if Path(weights).is_absolute():
        return Path(weights)
    os.environ.update(QUIET)  # the library reads these as it is imported
    from huggingface_hub import errors, hf_hub_download

    with suppress(OSError, ValueError):
        return Path(hf_hub_download(weights, HUB_FILE, local_files_only=True))
    try:
        return Path(hf_hub_download(weights, HUB_FILE))
    except errors.GatedRepoError:
        cause = "that model is gated; accept its terms, and set HF_TOKEN"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        cause = "the model hub has no public model of that name"
    except errors.LocalEntryNotFoundError:
        cause = f"the model hub cannot be reached or refuses it; give the path of its {HUB_FILE}"
    except errors.EntryNotFoundError:
        cause = f"that model has no {HUB_FILE}. Pickled weights are never loaded"
    except Exception as error:  # the disk, or any of the library's transports
        cause = f"its download failed ({one_line(error)})"
    raise BadInput(f"model.weights={weights} is no file, and {cause}.")
