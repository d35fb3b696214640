"""A user's task whose knob plants a fault, or an honest rewrite."""

import torch.nn.functional as F
from tasks import Regression
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook


class Knobbed(Regression):
    """`way` names the method that changes the model."""

    def __init__(self, way=None):
        super().__init__()
        self.way = way

    def build(self):
        self.model = super().build().insert(2, nn.Dropout(0.2))
        if self.way:
            getattr(self, self.way)()
        return self.model

    def on_first_batch(self, act):
        handle = self.model.register_forward_pre_hook(lambda *_: (handle.remove(), act())[0])

    def rate_in_a_closure(self):
        rate, self.model[2].p = self.model[2].p, 0.0
        self.model[2].forward = lambda x: F.dropout(x, rate)

    def other_rate(self):
        self.model[2].p = 0.1

    def no_dropout(self):
        self.model[2].forward = lambda x: x

    def other_optimizer(self):
        self.on_first_batch(lambda: register_optimizer_step_post_hook(lambda optimizer, *_: optimizer.state.clear()))

    def gradient_not_accumulated(self):
        self.model.register_forward_pre_hook(lambda model, _: model.zero_grad())

    def cache_misses_the_fused_optimizers_step(self):
        weight, copies = self.model[3].weight, {}

        def forward(x):
            copy = copies.setdefault(weight._version, weight.detach().clone())
            return F.linear(x, weight + (copy - weight.detach()), self.model[3].bias)

        self.model[3].forward = forward
