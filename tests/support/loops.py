"""The loops that must work under every launcher and on every device."""

import functools

import torch
from torch import nn

from tests.support.models import WIDTH, adamw, error_of, mlp, train, weights, wrapped

OPTIMIZERS = [
    (torch.optim.SGD, {}),
    (torch.optim.SGD, {"momentum": 0.8, "dampening": 0.3, "weight_decay": 0.1}),
    (torch.optim.SGD, {"momentum": 0.5, "maximize": True, "weight_decay": 0.1}),
    (torch.optim.Adam, {"eps": 1e-2, "weight_decay": 0.1, "betas": (0.7, 0.9)}),
    (torch.optim.Adam, {"eps": 1e-2, "amsgrad": True, "betas": (0.9, 0.1)}),
    (torch.optim.Adam, {"eps": 1e-2, "weight_decay": 0.1, "decoupled_weight_decay": True}),
    (torch.optim.AdamW, {"eps": 1e-2, "amsgrad": True, "maximize": True, "betas": (0.9, 0.1)}),
    (torch.optim.AdamW, {"eps": 1e-2, "fused": True}),
    (torch.optim.Adamax, {"eps": 1e-2}),
    (torch.optim.Adamax, {"eps": 1e-2, "betas": (0.7, 0.8), "weight_decay": 0.1, "maximize": True}),
    (torch.optim.Adagrad, {"eps": 1e-2}),
    (torch.optim.Adagrad, {"lr_decay": 0.2, "initial_accumulator_value": 0.1, "weight_decay": 0.1}),
    (torch.optim.RMSprop, {"eps": 1e-1, "weight_decay": 0.1, "maximize": True}),
    (torch.optim.RMSprop, {"eps": 1e-1, "momentum": 0.5, "alpha": 0.9}),
    (torch.optim.RMSprop, {"eps": 1e-1, "centered": True}),
    (torch.optim.RMSprop, {"eps": 1e-1, "centered": True, "momentum": 0.5}),
]


def with_optimizer(run, kind, **options):
    model, optimizer = wrapped(run, mlp(), lambda parameters: kind(parameters, **options))
    train(run, model, optimizer)
    return weights(model)


def plain_adamw(run):
    return with_optimizer(run, adamw)


def nesterov(run):
    options = {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.05}
    return with_optimizer(run, torch.optim.SGD, **options)


def groups_under_one_cycle(run):
    model = mlp()
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.2},
        {"params": []},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0},
    ]
    optimizer = adamw(groups)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.05, 0.1, 0.02], total_steps=9)
    run.wrap(model, optimizer)
    for step in range(8):
        train(run, model, optimizer, [step])
        scheduler.step()
    return weights(model)


def tied_weight(run):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), mlp(), nn.Linear(WIDTH, WIDTH))
    model[2].weight = model[0].weight
    train(run, *wrapped(run, model))
    assert model[2].weight is model[0].weight
    return weights(model)


def stock_clipping(run):
    model, optimizer = wrapped(run, mlp())
    norms = []
    for step, limit in enumerate([0.1, 100, 0.3, 0.05]):
        run.backward(functools.partial(error_of, model, step))
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), limit))
        optimizer.step()
        optimizer.zero_grad()
    assert norms[0] > 0.1
    return weights(model), norms


def several_passes(run):
    model, optimizer = wrapped(run, mlp())
    for step, pattern in enumerate(["llS", "llS", "SS", "SlS", "S", "Sl", "lSll"]):
        for index, kind in enumerate(pattern):
            loss_of = functools.partial(error_of, model, step, index)
            if kind == "l":
                with run.no_sync(model):
                    run.backward(loss_of)
            else:
                run.backward(loss_of)
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


def two_models(run):
    maker, maker_optimizer = wrapped(run, mlp())
    critic, critic_optimizer = wrapped(run, mlp(), adamw)
    for step in range(4):
        critic_optimizer.zero_grad()
        run.backward(functools.partial(error_of, lambda x: critic(maker(x).detach()), step, 0))
        critic_optimizer.step()
        maker_optimizer.zero_grad()
        run.backward(functools.partial(error_of, lambda x: critic(maker(x)), step, 1))
        maker_optimizer.step()
    return weights(maker), weights(critic)


LOOPS = [plain_adamw, nesterov, groups_under_one_cycle, tied_weight, stock_clipping, several_passes]
