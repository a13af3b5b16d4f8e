"""Reads values in many ways. A word at the end of a line says what a rehearsal makes of it."""

import copy
import math

import numpy as np
import torch
from torch import nn

narrow, wide = nn.Linear(16, 4).cuda(), nn.Linear(16, 512).cuda()
optimizer = torch.optim.SGD([*narrow.parameters(), *wide.parameters()])
rows, labels = torch.randn(64, 16).cuda(), torch.randint(4, (64,)).cuda()
names = list("abcd")


class Meter:
    def __init__(self):
        self.total = 0

    def update(self, value, count=1):
        self.total += value * count


class EarlyExit(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        x = self.first(x)
        if torch.isnan(x).any():
            x = x.nan_to_num()
        assert x.isfinite().all()
        if x.abs().mean() < 0.1:  # decides
            return x
        return self.second(x)


class MixtureOfExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(16, 4)
        self.experts = nn.ModuleList(nn.Linear(16, 16) for _ in range(4))

    def forward(self, x):
        chosen, result = self.router(x).topk(2).indices, torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            tokens, _ = torch.where(chosen == number)
            print("expert", number, len(tokens))
            if len(tokens):
                result = result.index_add(0, tokens, expert(x[tokens]))
        return result


def logged(best=math.inf):
    meter, logits = Meter(), narrow(rows)
    loss = nn.functional.cross_entropy(logits, labels)
    if not torch.isfinite(loss) or torch.isnan(logits).sum() > 0:
        raise SystemExit("diverged")
    if not math.isfinite(value := loss.item()) or loss > 100:
        raise SystemExit("diverged")
    meter.update(value, len(rows))
    correct = int((logits.argmax(1) == labels).sum())
    guesses = logits.argmax(1).cpu().numpy()
    print(f"{1 / value:.2f}", correct, names[guesses[0]], np.mean(guesses == 1), loss)
    print(logits[0, int(guesses[0])].item())
    if value < 10:
        loss.backward()
        optimizer.step()
    if value < best:
        best = value
        torch.save(copy.copy(narrow.state_dict()), "best.pt")


def scaled():
    scaler, steps = torch.amp.GradScaler(), []
    hook = optimizer.register_step_post_hook(lambda *_: steps.append(1))
    scaler.scale(narrow(rows).sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    hook.remove()
    print("steps under a scaler", len(steps))


def known():
    assert (2 ** torch.arange(4, device="cuda")).tolist() == [1, 2, 4, 8]
    count = int((labels > 1).sum())
    print("known", count == int((labels.cpu() > 1).sum()), len(wide(rows[labels > 1])) == count)


def generate(longest=5):
    length, is_open = 0, torch.ones(64, dtype=torch.int64, device="cuda")
    while is_open.max() > 0:
        length, token = length + 1, narrow(rows).argmax(1)
        is_over = torch.isin(token, labels[:1]) | torch.full_like(token, length >= longest).bool()
        is_open = is_open & ~is_over
    print("generated", length)


def masked():
    print("selected", len(wide(rows[narrow(rows)[:, 0] > 0.7])))  # selects


def branch():
    if narrow(rows).mean() > 0:  # decides
        wide(rows)


def branch_on_a_variable():
    score = narrow(rows).mean().item()  # decides
    is_hard = score < 0.2
    return wide(rows) if is_hard else None


def count():
    with torch.no_grad():
        kept = int((narrow(rows)[:, 0] > 0).sum())  # decides
    wide(rows[:kept])


def through_numpy():
    scores = narrow(rows).detach().cpu().numpy()  # decides
    chosen = np.ones((64, 16), dtype="float32")[scores[:, 0] > 0]
    wide(torch.from_numpy(chosen).cuda())


def score():
    return narrow(rows).sum().item()  # decides


def returned():
    for _ in range(round(score())):
        wide(rows)


def made(size):
    return torch.zeros(size, 16, device="cuda")


def passed_on():
    made(narrow(rows).argmax().item())  # decides


class Growing:
    def look(self):
        self.rays = int(narrow(rows).sum())  # decides

    def render(self):
        wide(torch.rand(self.rays, 16, device="cuda"))


def episode():
    is_done = narrow(rows).sum().item() > 0  # decides
    states = []
    while not is_done:
        states.append(wide(rows))
        is_done = Meter.step(is_done)


def listed():
    state = {"counts": []}
    state["counts"].append(int(narrow(rows).sum()))  # decides
    wide(rows.repeat(max(state["counts"]) + 1, 1))


def distinct():
    wide(rows[narrow(rows).argmax(1).unique()])  # decides


for case in (
    logged,
    scaled,
    known,
    generate,
    masked,
    branch,
    branch_on_a_variable,
    count,
    through_numpy,
):
    case()
returned(), passed_on(), distinct(), episode(), listed(), Growing().look()
EarlyExit().cuda()(rows), MixtureOfExperts().cuda()(rows)
