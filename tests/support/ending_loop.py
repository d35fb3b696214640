"""A LoRA loop whose schedule states its length. It prints the number of 16-bit weights after each step."""

import gc

import torch
from jobs import adapted

STEPS = 6

model = adapted()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
for ids in torch.randint(3, 200, (STEPS, 2, 12)):
    model(input_ids=ids, labels=ids).loss.backward()
    optimizer.step()
    schedule.step()
    gc.collect()
    weights = (each for each in gc.get_objects() if type(each) is torch.nn.Parameter)
    print("copies:", sum(weight.dtype is torch.bfloat16 for weight in weights))
