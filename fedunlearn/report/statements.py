"""What is true of one request now, in words for the person whose images they are.

The letter and the report both say it with these sentences, so they cannot disagree.
"""

from collections.abc import Iterator
from datetime import date

from fedunlearn.formatting import counted
from fedunlearn.request import SERVER, RequestStatus


def day(timestamp: str) -> str:
    when = date.fromisoformat(timestamp[:10])
    return f"{when.day} {when:%B %Y}"


def headline(status: RequestStatus) -> tuple[str, str]:
    """Return a tone, which is `good`, `unsure` or `bad`, and the state in a few words."""
    if status.readmitted:
        return "unsure", "Carried out, but consent was given anew afterwards"
    if status.overdue:
        return "bad", "Overdue: not yet removed from the model"
    if status.reopened:
        return "bad", "Open again: the server was restored from a backup"
    if status.status != "applied":
        return "bad", "Not yet removed from the model"
    if status.partial:
        return "unsure", "Handled at one site only: the same data was also held elsewhere"
    if status.client == SERVER and status.verdict == "exact":
        return "good", "The model in use does not depend on them"
    if status.verdict == "exact":
        return "good", "Removed from the model in use"
    if status.verdict in ("suppressed", "forgotten"):
        return "unsure", "Suppressed in the model, until it is trained again"
    return "unsure", "Out of training, but not yet removed from the model"


def subject(status: RequestStatus) -> str:
    return {
        "patient": f"one patient's images at {status.client}",
        "records": f"a list of images at {status.client}",
        "class": f'the images of the class "{status.label}"',
        "client": f"all images of {status.client}",
    }[status.kind]


def statements(status: RequestStatus) -> dict[str, list[str]]:
    """Return the sentences on each place where the images, or what they taught, can be."""
    originals = {
        "The original files": [
            "This software never changes or deletes the files that the images came from, such as "
            "a medical record. The hospital that holds them has to say what became of those."
        ]
    }
    if status.readmitted:
        return originals | {"New consent": list(_readmission(status, status.readmitted))}
    if status.client == SERVER:
        return originals | {
            "The working copies": list(_working_copies(status)),
            "The model": list(_checked_model(status)),
        }
    return originals | {
        "Further training": list(_training(status)),
        "The working copies": list(_working_copies(status)),
        "The model": list(_model(status)),
        "Earlier versions of the model": list(_earlier_models(status)),
    }


def _readmission(status: RequestStatus, readmitted: str) -> Iterator[str]:
    yield (
        f"On {day(readmitted)}, {status.client} recorded that the patient has consented again. The "
        "request had been carried out by then."
    )
    yield (
        "After that day, the software may again have copied and used the images, and the model may "
        "have learned from them. Only a later request ends that, and it has a letter of its own."
    )


def _checked_model(status: RequestStatus) -> Iterator[str]:
    """Speak of the server's own images."""
    if status.from_sums:
        yield "The server used these images to check the model, and to choose its settings."
    else:
        yield "The server used these images to check the model. They were in no round of training."
        yield (
            "When the model was changed for other requests, they may have been used for that, and "
            "sent to the site that made the change."
        )
    if status.verdict == "exact" and status.answered:
        yield f"No model in use since {day(status.answered)} depends on them."
    else:
        yield "The model in use may still depend on them."
        yield f"It {'was' if status.overdue else 'is'} to be made anew by {day(str(status.due))}."
    yield "Earlier versions of the model, wherever they are kept, may depend on them."
    if status.partial:
        yield "Identical copies of an image were found elsewhere. This does not cover those."


def _training(status: RequestStatus) -> Iterator[str]:
    if status.excluded:
        yield (
            "No round of training that began after the request was taken up, on "
            f"{day(status.excluded)}, has used these images, and none will without new consent."
        )
        yield "They may have been used to carry out requests about them, and to test the result."
    else:
        yield f"{status.client} keeps its own images of the class out of training."
        yield "The other sites do so only once the operator has agreed."
    if status.partial:
        yield (
            "Other records of the same patient, or identical copies of an image, were found "
            "elsewhere. This request does not cover those."
        )


def _working_copies(status: RequestStatus) -> Iterator[str]:
    where = "each site" if status.kind == "class" else status.client
    copy = f"The software made its own copy of the images at {where}."
    if status.erased:
        yield f"{copy} By {day(status.erased)}, it had erased them."
        if status.has_readable_ids:
            yield "Their reference numbers stay there, so that the request can be recognised."
        elif status.kind == "client":
            yield "Its list of images no longer shows their reference numbers."
        else:
            yield (
                "Its list of images no longer shows their reference numbers. It keeps codes in "
                "their place, by which it can recognise them."
            )
        yield "A backup of that copy, if one was made earlier, still holds them."
    else:
        yield f"{copy} It is not confirmed that they have been erased."
        yield "They are erased once the model has been dealt with, and no open request needs them."
    if status.kind == "class":
        yield "The server keeps its own images of the class, to check that the class is gone."


def _model(status: RequestStatus) -> Iterator[str]:
    # Not "on": an earlier request that covers this one may have made the change.
    when = f"By {day(status.answered)}" if status.answered else ""
    if status.status == "applied" and status.verdict == "exact":
        how = "trained without them from its very first step"
        if status.from_sums:
            how = "computed afresh, from totals that the sites made without them"
        yield (
            f"{when}, these images had been removed from the model for good. Every model in use "
            f"since then was {how}."
        )
        if status.given_start:
            yield "It starts from a model that was made elsewhere, and keeps what that one holds."
        return
    if status.reopened:
        yield (
            "The server was restored from a backup that is older than its answer to this request. "
            "That answer no longer holds, and the model in use may hold what it learned from them."
        )
    elif status.status != "applied" or not status.model_changed:
        yield (
            "The model has not been changed for this request. It may hold what it learned from "
            "these images."
        )
    elif status.verdict == "suppressed":
        yield (
            f"{when}, the model had been changed. In tests, it then no longer gave an answer that "
            "it had learned to give such images. Traces may remain."
        )
    elif status.verdict == "forgotten":
        yield (
            f"{when}, the model had been changed, and the tests that were run no longer found the "
            "influence of these images. Traces may remain."
        )
    else:
        yield (
            f"{when}, the model had been changed, but no test showed that the influence of these "
            "images is gone."
        )
    again = "computed again" if status.from_sums else "trained again"
    if status.status == "proposed":
        yield f"It will be {again} without them only if the operator agrees."
    elif status.due and status.overdue:
        yield f"It was to be {again} without them by {day(status.due)}. That is overdue."
    elif status.due:
        yield f"It is to be {again} from the start, without them, by {day(status.due)}."
    if status.retraining_paused:
        yield "That training has begun, and is waiting for a site that is not taking part."


def _earlier_models(status: RequestStatus) -> Iterator[str]:
    if not status.recipients:
        yield "The server has not yet said which copies of the model exist."
        return
    if status.older_models:
        yield (
            f"The server still has {counted(status.older_models, 'other model file')} that may "
            "hold what was learned from these images."
        )
    if status.from_sums and status.verdict == "exact" and not status.older_models:
        yield "The server has deleted the earlier totals that held these images."
    if status.copies:
        files = (f"{c.file} ({c.kind} of {day(c.time)})" for c in status.copies)
        yield f"These files may hold it, and are not marked as deleted: {', '.join(files)}."
    if not (status.older_models or status.copies):
        yield (
            "The server has no earlier version that holds it, and knows of no export or backup "
            "that may."
        )
    yield (
        "These sites were sent, or may have been sent, a version that holds it: "
        f"{', '.join(status.recipients)}. Copies that they or anyone else made are not known here."
    )
