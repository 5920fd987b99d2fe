"""Every branch on torch's version in Python. Each goes with the last version that needs it."""

import torch

# Unless "hccl" is named alone, torch picks a default backend that the process group does not have.
PICKS_ABSENT_DEFAULT_BACKEND = torch.__version__ < "2.14"

# A process group gives its sequence number only for the backends on a fixed list.
HIDES_SEQUENCE_NUMBERS = torch.__version__ < "2.14"
