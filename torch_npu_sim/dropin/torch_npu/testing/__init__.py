"""Helpers for tests that are written for a card."""

from torch_npu_sim._not_simulated import explain_missing_names

explain_missing_names(globals())
