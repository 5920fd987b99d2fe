"""Every branch on torch's version in Python. Each goes with the last version that needs it."""

import warnings

import torch

NEWEST_TESTED_SERIES = (2, 16)
_SERIES = tuple(int(number) for number in torch.__version__.split(".")[:2])

# Unless "hccl" is named alone, torch picks a default backend that the process group does not have.
PICKS_ABSENT_DEFAULT_BACKEND = _SERIES < (2, 14)

# A process group gives its sequence number only for the backends on a fixed list.
HIDES_SEQUENCE_NUMBERS = _SERIES < (2, 14)

# DTensor may have no rule for detach_, which autograd calls on the results that have no gradient.
CANNOT_DETACH_DTENSORS = _SERIES < (2, 10)


def warn_if_untested() -> None:
    if _SERIES > NEWEST_TESTED_SERIES:
        newest = ".".join(map(str, NEWEST_TESTED_SERIES))
        warnings.warn(
            f"torch_npu_sim was tested with torch up to {newest}, and this is {torch.__version__}. "
            f"If something fails, try torch {newest}.",
            stacklevel=2,
        )
