"""torch.compile on the device. Each module is loaded when torch loads the part that it adapts.

A graph that uses the device is traced as on a card, and then runs op by op: generated code would
bypass the chip's rules.
"""
