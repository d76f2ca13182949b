"""What the constructors of survival models share."""

from __future__ import annotations

from typing import Any

import numpy as np

# These register how a time to an event is imputed and weighted.
import smmissing.imputation.survival
import smmissing.weighting.survival  # noqa: F401
from smmissing.data.arguments import read_groups
from smmissing.data.intake import DataOptions, Intake


def take_in(data: Any, subject: Any, arguments: DataOptions) -> tuple[Intake, np.ndarray | None]:
    """Return the intake and the subjects' codes. Subjects are the clusters, unless others are given."""
    if subject is not None and arguments.get("groups") is None and arguments.get("design") is None:
        arguments = {**arguments, "groups": subject}
    intake = Intake(data, **arguments)
    return intake, read_groups(intake.source, subject, False, "subject")
