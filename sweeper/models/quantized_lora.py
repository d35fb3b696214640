"""The fused LoRA layer on a 4-bit frozen layer. Importing this needs bitsandbytes."""

import bitsandbytes
from peft.tuners.lora.bnb import Linear4bit

from sweeper.models.lora import FusedLinear
from sweeper.models.quantized import weight_of


class FusedLinear4bit(FusedLinear, Linear4bit):
    frozen_class = bitsandbytes.nn.Linear4bit
    frozen_weight = staticmethod(weight_of)
