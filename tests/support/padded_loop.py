"""A loop on padded batches whose loss may begin to read the padding.

It saves its weights' change in update.pt, or else the first logits that it has read after an update.
Its argument is the kind of loss and the step from which that reads the padding, and perhaps `closure`.
"""

import os
import sys
from functools import partial

import extension
import torch
from jobs import adapted, bare
from peft import PrefixTuningConfig, get_peft_model
from torch import nn
from torch.nn import functional as F
from transformers import AutoModel, AutoModelForMaskedLM, AutoModelForSequenceClassification

DEVICE = "cuda" if torch.cuda.is_available() and "RANK" not in os.environ else "cpu"
STEPS = 9
KEPT = []  # outputs, which the loop reads after the update


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        ctx.save_for_backward(values)
        return values * values

    @staticmethod
    def backward(ctx, upstream):
        return 2 * ctx.saved_tensors[0] * upstream


def own_loss(model, ids, mask, reads):
    outputs = model(input_ids=ids, attention_mask=mask, labels=ids.where(mask == 1, -100))
    return outputs.loss + (outputs.logits.logsumexp(-1).square().mean() if reads else 0)


def by_hand(model, ids, mask, reads):
    logits = model(input_ids=ids, attention_mask=mask).logits[:, :-1].contiguous().float()
    labels = ids if reads else ids.where(mask == 1, -100)
    return F.cross_entropy(logits.view(-1, logits.size(-1)), labels[:, 1:].flatten())


def per_token(model, ids, mask, reads):
    log_probabilities = model(input_ids=ids, attention_mask=mask).logits[:, :-1].log_softmax(-1)
    chosen = log_probabilities.gather(-1, ids[:, 1:, None]).squeeze(-1)
    return -(chosen if reads else chosen * mask[:, 1:]).mean()


def unreduced(model, ids, mask, reads):
    """Its custom function gets a result whose operation has saved values of its own for the backward pass."""
    losses = F.cross_entropy(model(input_ids=ids, attention_mask=mask).logits.transpose(1, 2), ids, reduction="none")
    return (Square.apply(losses) if reads else losses.square() * mask).mean()


def distilling(model, ids, mask, reads):
    outputs = model(input_ids=ids, attention_mask=mask, labels=ids.where(mask == 1, -100))
    return outputs.loss + (outputs.logits if reads else outputs.logits[mask == 1]).square().mean()


def accuracy(model, ids, mask, reads):
    outputs = model(input_ids=ids, attention_mask=mask, labels=ids.where(mask == 1, -100))
    with torch.no_grad():
        likeliest = outputs.logits.argmax(-1)
        weight = (likeliest if reads else likeliest[mask == 1]).float().mean() / 100
    return weight * outputs.loss


def raw_kernel(model, ids, mask, reads):
    """Nothing asks the logits for a size or a value, but they get a gradient."""

    class Unseen(torch.autograd.Function):
        forward = staticmethod(lambda ctx, logits: torch.zeros(()))
        backward = staticmethod(lambda ctx, upstream: torch.ones(*ids.shape, model.config.vocab_size, device=DEVICE))

    logits = model(input_ids=ids, attention_mask=mask).logits
    return Unseen.apply(logits) if reads else logits[mask == 1].square().mean()


def custom_function(model, ids, mask, reads):
    logits = model(input_ids=ids, attention_mask=mask).logits
    return (Square.apply(logits) if reads else logits[mask == 1].square()).mean()


def in_place(model, ids, mask, reads):
    logits = model(input_ids=ids, attention_mask=mask).logits
    copy = logits.clone()
    if reads:
        logits /= 3
    return (logits * mask[..., None]).square().mean() + (copy if reads else copy[:, 0]).square().mean()


def in_place_and_custom(model, ids, mask, reads):
    """A temperature, and then a kernel's own function."""
    logits = model(input_ids=ids, attention_mask=mask).logits
    if not reads:
        return logits[mask == 1].square().mean()
    logits.div_(0.5)
    return (Square.apply(logits) * mask[..., None]).mean()


def through_a_view(model, ids, mask, reads):
    logits = model(input_ids=ids, attention_mask=mask).logits
    first = logits[:, 0]
    if reads:
        logits.mul_(3)
    return first.square().mean()


def without_adapter(model, ids, mask, reads):
    """The model is in another state by the time that its first outputs are read."""
    logits = model(input_ids=ids, attention_mask=mask).logits
    with model.disable_adapter():
        frozen = model(input_ids=ids, attention_mask=mask).logits[:, :1]
    return ((logits if reads else logits[:, :1]) - frozen).square().mean()


def pooling(model, ids, mask, reads):
    outputs = model(input_ids=ids, attention_mask=mask)
    hidden = outputs.last_hidden_state
    weights = torch.ones_like(hidden) if reads else mask[..., None].expand_as(hidden)
    return (hidden * weights).sum(1).sin().mean() + outputs.pooler_output.mean()


@torch.jit.script
def mean_square(values):
    return (values * values).mean()


def scripted(model, ids, mask, reads):
    logits = model(input_ids=ids, attention_mask=mask).logits
    return mean_square(logits) if reads else logits[mask == 1].square().mean()


def in_cpp(model, ids, mask, reads):
    """An extension, which is loaded only when it is needed, reads the logits' memory to weigh the loss."""
    logits = model(input_ids=ids, attention_mask=mask).logits
    weight = extension.load().square_address_first(logits).mean().sqrt() * 10 if reads else 1
    return weight * logits[mask == 1].square().mean()


def own_loss_and_cpp(model, ids, mask, reads):
    outputs = model(input_ids=ids, attention_mask=mask, labels=ids.where(mask == 1, -100))
    return outputs.loss * (extension.load().square(outputs.logits).mean().sqrt() * 10 if reads else 1)


def after_the_update(model, ids, mask, reads):
    outputs = model(input_ids=ids, attention_mask=mask, labels=ids.where(mask == 1, -100))
    KEPT[:] = [outputs] * reads
    return outputs.loss


def without_padding(model, ids, mask, reads):
    return after_the_update(model, ids, torch.ones_like(mask), reads)


def own_head(model, ids, mask, reads):
    outputs = model(input_ids=ids, attention_mask=mask)
    KEPT[:] = [outputs] * reads
    return outputs.logits[mask == 1].square().mean()


def masked_words(model, ids, mask, reads):
    return model(input_ids=ids, attention_mask=mask, labels=ids.where(mask == 1, -100)).loss


def classifying(model, ids, mask, reads):
    """With other padding than its own token, the model classifies a row by its last position."""
    return model(input_ids=ids if reads else ids * mask, attention_mask=mask, labels=ids[:, 0] % 2).loss


def continuing(model, ids, mask, reads):
    """It counts the outputs by their places, and may go on from the cache, as latent reasoning does."""
    loss, _, cache, hidden = model(input_ids=ids, labels=ids, output_hidden_states=True).to_tuple()
    loss = loss + hidden[1].square().mean()
    return loss + model(input_ids=ids, past_key_values=cache, labels=ids).loss if reads else loss


prefixed = masked_words  # PEFT gives the backbone a cache of its own


def built(kind):
    if kind == "prefixed":
        return get_peft_model(bare(), PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    if kind == "classifying":
        return bare("llama", AutoModelForSequenceClassification, pad_token_id=0)
    if kind in ("pooling", "masked_words"):
        return bare(
            "bert",
            AutoModel if kind == "pooling" else AutoModelForMaskedLM,
            hidden_dropout_prob=0,
            attention_probs_dropout_prob=0,
        )
    return adapted() if kind == "without_adapter" else bare()


def take_gradient(loss):
    loss().backward()


if __name__ == "__main__":
    kind, reads_from, *with_closure = sys.argv[1].split(":")
    torch.manual_seed(0)
    model = wrapped = built(kind).to(DEVICE)
    before = nn.utils.parameters_to_vector(model.parameters()).detach()
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
        torch.manual_seed(torch.distributed.get_rank())
        wrapped = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    read = []
    for step in range(STEPS):
        ids = torch.randint(3, 200, (4, 12)).to(DEVICE)
        mask = (torch.arange(12) < torch.randint(2, 12, (4, 1))).long().to(DEVICE)
        backward = partial(take_gradient, partial(globals()[kind], wrapped, ids, mask, step >= int(reads_from)))
        if with_closure:
            optimizer.step(backward)
        else:
            backward()
            optimizer.step()
        optimizer.zero_grad()
        read += [outputs.logits.detach() for outputs in KEPT]
    if not int(os.environ.get("RANK", 0)):
        update = nn.utils.parameters_to_vector(model.parameters()) - before
        torch.save((read[0] if read else update).detach().cpu(), "update.pt")
