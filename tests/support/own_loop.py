"""A script that owns its loop, in the form that its argument names. It saves its weights' change in update.pt."""

import copy
import os
import sys
import time

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, TensorDataset

DEVICE = "cuda" if torch.cuda.is_available() and "RANK" not in os.environ else "cpu"
STEPS, WIDTH = int(os.environ.get("STEPS", 14)), 16


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, hidden):
        return hidden + self.down(F.gelu(self.up(self.norm(hidden))))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, hidden):
        for block in self.blocks:
            hidden = block(hidden)
        return hidden


def draw():
    return torch.randn(8, WIDTH).to(DEVICE)


def loss_of(model):
    inputs = draw()
    return F.mse_loss(model(inputs), inputs.roll(1, 1))


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def plain(model, other):
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(STEPS):
        descend(optimizer, loss_of(model))


def scaled(model, other):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    scaler = torch.amp.GradScaler(DEVICE)
    for _ in range(STEPS):
        for _ in range(3):
            scaler.scale(loss_of(model) / 3).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        optimizer.zero_grad(set_to_none=False)


def autocast(model, other):
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(STEPS):
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = loss_of(model)
        descend(optimizer, loss)


def closure(model, other):
    optimizer = torch.optim.LBFGS(model.parameters(), 0.05, max_iter=2)
    for _ in range(STEPS):
        inputs = draw()

        def evaluate(inputs=inputs):
            optimizer.zero_grad()
            loss = F.mse_loss(model(inputs), inputs.roll(1, 1))
            loss.backward()
            return loss

        optimizer.step(evaluate)


def ema(model, other):
    """The average is the teacher, too."""
    teacher = copy.deepcopy(model).requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(STEPS):
        inputs = draw()
        descend(optimizer, F.mse_loss(model(inputs), teacher(inputs.roll(1, 1))))
        for average, weight in zip(teacher.parameters(), model.parameters(), strict=True):
            average.data.lerp_(weight.data, 0.3)
    other.load_state_dict(teacher.state_dict())


def hooks_backward(model, other):
    """As Opacus pairs each backward pass with the input of its forward pass."""
    inputs = []
    layer = model.blocks[1].down
    layer.register_forward_hook(lambda module, given, output: inputs.append(given))
    layer.register_full_backward_hook(lambda *_: inputs.pop() and None)
    plain(model, other)


def two_optimizers(model, other):
    matrices = torch.optim.RMSprop([weight for weight in model.parameters() if weight.ndim == 2], 1e-3)
    others = torch.optim.AdamW([weight for weight in model.parameters() if weight.ndim < 2])
    for _ in range(STEPS):
        loss_of(model).backward()
        matrices.step()
        others.step()
        model.zero_grad()


def gan(generator, critic, penalty=None):
    generating, judging = torch.optim.Adam(generator.parameters()), torch.optim.Adam(critic.parameters())
    for _ in range(STEPS):
        fake = generator(draw())
        loss = F.softplus(critic(fake.detach())).mean() + F.softplus(-critic(draw() + 1)).mean()
        descend(judging, loss + (penalty(critic) if penalty else 0))
        descend(generating, F.softplus(-critic(fake)).mean())


def gradient_penalty(generator, critic):
    def penalty(critic):
        inputs = draw().requires_grad_()
        return torch.autograd.grad(critic(inputs).sum(), inputs, create_graph=True)[0].square().mean()

    gan(generator, critic, penalty)


def late_penalty(generator, critic):
    """The critic's inputs are no leaves, and the generator's call is a part of the same graph."""
    critic.blocks.append(nn.BatchNorm1d(WIDTH, affine=False).to(DEVICE))
    optimizer = torch.optim.SGD([*generator.parameters(), *critic.parameters()], 0.1)
    for step in range(STEPS):
        fake = generator(draw())
        scores = critic(fake).sin()
        loss = scores.mean()
        if step > 6:
            slopes = torch.autograd.grad(
                scores.square().sum(), [fake, generator.blocks[0].up.weight], create_graph=True
            )
            loss = loss + sum(slope.square().mean() for slope in slopes)
        descend(optimizer, loss)
    generator.blocks[0].norm.bias.data += critic.blocks.pop(2).running_mean


def late_curvature(model, other):
    """Steps along the gradient and the Hessian's product with it, in a language model's own loss."""
    from jobs import bare

    text = bare("llama", attn_implementation="eager").to(DEVICE)
    weights = list(text.parameters())
    before = nn.utils.parameters_to_vector(weights).detach()
    optimizer = torch.optim.SGD(weights, 0.02)
    for step in range(STEPS):
        ids = torch.randint(3, 200, (4, 12)).to(DEVICE)
        mask = (torch.arange(12) < torch.randint(2, 12, (4, 1))).long().to(DEVICE)
        loss = text(input_ids=ids, attention_mask=mask, labels=ids.where(mask == 1, -100)).loss
        if step > 6:
            gradients = torch.autograd.grad(loss, weights, create_graph=True)
            loss = loss + 0.02 * sum(each.square().sum() for each in gradients)
        descend(optimizer, loss)
    change = (nn.utils.parameters_to_vector(weights) - before).detach()
    model.blocks[0].up.weight.data += change[-2 * WIDTH * WIDTH :].view(-1, WIDTH) + change.norm()


def asks_for_gradients(model, other):
    weights = list(model.parameters())
    optimizer = torch.optim.AdamW(weights)
    for _ in range(STEPS):
        for weight, gradient in zip(weights, torch.autograd.grad(loss_of(model), weights), strict=True):
            weight.grad = gradient
        optimizer.step()


def by_hand(model, other):
    parts = [part for net in (model, other) for block in net.blocks for part in (block.up, block.down)]
    optimizer = torch.optim.AdamW([*model.parameters(), *other.parameters()])
    for _ in range(STEPS):
        hidden = draw()
        for part in parts:
            hidden = part(hidden).tanh()
        descend(optimizer, hidden.square().mean())


def layer_by_layer(model, other):
    for block in model.blocks:
        optimizer = torch.optim.SGD(block.parameters(), 0.1)
        for _ in range(STEPS):
            descend(optimizer, (draw() @ block.up.weight.T).square().mean())


def evaluates(model, other):
    model.blocks.append(nn.BatchNorm1d(WIDTH).to(DEVICE))
    optimizer = torch.optim.SGD(model.blocks[:2].parameters(), 0.1)
    for step in range(STEPS):
        descend(optimizer, loss_of(model.train()))
        if step % 3 == 0:
            with torch.no_grad():
                other.blocks[0].norm.bias += model.eval()(draw()).mean(0)
    del model.blocks[2]


def compiled(model, other):
    plain(torch.compile(model, backend="aot_eager"), other)


def ddp(model, other):
    torch.distributed.init_process_group("gloo")
    torch.manual_seed(torch.distributed.get_rank())
    wrapped = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(STEPS):
        with wrapped.no_sync():
            loss_of(wrapped).backward()
        loss_of(wrapped).backward()
        optimizer.step()
        optimizer.zero_grad()


def uneven_ranks(model, other):
    torch.distributed.init_process_group("gloo")
    wrapped = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())
    with wrapped.join():
        for _ in range(STEPS if torch.distributed.get_rank() else 4):
            descend(optimizer, loss_of(wrapped))


def fabric(model, other):
    from lightning.fabric import Fabric

    fabric = Fabric(accelerator=DEVICE, devices=1)
    wrapped, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
    for _ in range(STEPS):
        fabric.backward(loss_of(wrapped))
        optimizer.step()
        optimizer.zero_grad()


def pooling(model, other, reads_padding_from=STEPS):
    """A language model in front of the model, on padded batches."""
    from jobs import bare

    text = bare("llama").model.to(DEVICE)
    optimizer = torch.optim.SGD([*text.parameters(), *model.parameters()], 0.1)
    for step in range(STEPS):
        ids = torch.randint(3, 200, (4, 12)).to(DEVICE)
        mask = (torch.arange(12) < torch.randint(2, 12, (4, 1))).long().to(DEVICE)
        hidden = text(input_ids=ids, attention_mask=mask, use_cache=False)[0][..., :WIDTH]
        if step < reads_padding_from:
            hidden = hidden * mask[..., None]
        descend(optimizer, model(hidden.mean(1)).square().mean())


def pooling_the_padding(model, other):
    pooling(model, other, reads_padding_from=9)


class Augmented(Dataset):
    def __len__(self):
        return 2 * STEPS

    def __getitem__(self, index):
        time.sleep(0.02)
        return (torch.randn(WIDTH),)


def from_loader(model, data):
    optimizer = torch.optim.AdamW(model.parameters())
    for (inputs,) in DataLoader(data, 2, shuffle=True):
        descend(optimizer, model(inputs.to(DEVICE)).square().mean())


def random_loader(model, other):
    from_loader(model, Augmented())


def fixed_loader(model, other):
    from_loader(model, TensorDataset(torch.randn(2 * STEPS, WIDTH)))


def unseeded(model, other):
    torch.seed()
    plain(model, other)


def in_a_notebook(model, other):
    """Its cell is run twice."""
    for _ in range(2):
        if os.environ.get("AUTO"):
            import sweeper

            sweeper.auto("checkpointing=full")
        plain(model, other)


def broken_library(model, other):
    sys.modules["sweeper.loops.watched.run"] = None
    vars(sys.modules.get("sweeper.loops.watched", os)).pop("run", None)
    plain(model, other)


def broken_search(model, other):
    from sweeper.search.search import Search

    Search.record = lambda *_: 1 / 0
    plain(model, other)


def convolves(model, other):
    network = nn.Sequential(nn.Unflatten(1, (1, 4, 4)), nn.ConvTranspose2d(1, 2, 1), nn.Flatten(), model.blocks[0].down)
    optimizer = torch.optim.Adadelta(network.to(DEVICE).parameters())
    for _ in range(4 * STEPS):
        descend(optimizer, loss_of(network))


def samples_after_its_first_step(model, other):
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(STEPS):
        descend(optimizer, loss_of(model))
        time.sleep(0.01 if step else 3)


def never_steps(model, other):
    loss_of(model).backward()


if __name__ == "__main__":
    torch.manual_seed(0)
    models = nn.ModuleList([Net(), Net()]).to(DEVICE)
    before = nn.utils.parameters_to_vector(models.parameters()).detach()
    globals()[sys.argv[1]](*models)
    if not int(os.environ.get("RANK", 0)):
        torch.save((nn.utils.parameters_to_vector(models.parameters()) - before).detach().cpu(), "update.pt")
