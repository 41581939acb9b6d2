"""Training that looks odd and is fine. No rule may find anything in any of these."""

import collections
import copy
import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler

LOOPS = {}


def healthy(loop):
    return LOOPS.setdefault(loop.__name__, loop)


def mlp(inputs, outputs, *middle):
    return nn.Sequential(nn.Linear(inputs, 32), *middle, nn.ReLU(), nn.Linear(32, outputs))


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def points(rows, rule):
    x = torch.randn(rows, len(rule))
    return x, (x @ rule).argmax(1)


def classify(rate=1e-2, schedule=None, steps=220, rows=32, kind=torch.optim.Adam):
    model, rule = mlp(8, 4), torch.randn(8, 4)
    optimizer = kind(model.parameters(), rate)
    scheduler = schedule and schedule(optimizer)
    for _ in range(steps):
        x, y = points(rows, rule)
        update(optimizer, F.cross_entropy(model(x), y))
        if scheduler:
            scheduler.step()


@healthy
def policy_gradient():
    policy = mlp(4, 2, nn.Dropout(0.2))
    optimizer = torch.optim.Adam(policy.parameters(), 1e-2)
    for _ in range(60):
        terms = []
        for state in torch.randn(random.randint(1, 6), 1, 4):
            choice = torch.distributions.Categorical(logits=policy(state))
            action = choice.sample()
            reward = (action == (state[0, 0] > 0)).item() - 0.5 + random.gauss(0, 2)
            terms.append(-choice.log_prob(action) * reward)
        update(optimizer, torch.cat(terms).sum())


@healthy
def q_learning_with_a_replay_buffer():
    net, buffer = mlp(4, 2), collections.deque(maxlen=150)
    target, optimizer = copy.deepcopy(net), torch.optim.Adam(net.parameters(), 3e-3)
    for step in range(240):
        state = torch.randn(4)
        with torch.no_grad():
            action = net(state).argmax()
        reward = torch.tensor(50.0 * (step > 120 and random.random() < 0.3))
        buffer.append((state, action, reward, torch.randn(4)))
        if len(buffer) >= 16:
            s, a, r, after = map(torch.stack, zip(*random.sample(buffer, 16), strict=True))
            with torch.no_grad():
                goal = r + 0.9 * target(after).amax(1)
            update(optimizer, F.mse_loss(net(s).gather(1, a[:, None])[:, 0], goal))
        if step % 40 == 0:
            target.load_state_dict(net.state_dict())


@healthy
def gan():
    maker, critic = mlp(4, 2, nn.BatchNorm1d(32)), mlp(2, 1)
    of_maker, of_critic = (torch.optim.Adam(m.parameters(), 2e-3) for m in (maker, critic))
    real, fake = torch.ones(32, 1), torch.zeros(32, 1)
    loss = F.binary_cross_entropy_with_logits
    for step in range(210):
        made, data = maker(torch.randn(32, 4)), torch.randn(32, 2) + 2
        update(of_critic, loss(critic(data), real) + loss(critic(made.detach()), fake))
        update(of_maker, loss(critic(made), real))
        if step % 50 == 0:
            with torch.no_grad():
                maker(torch.randn(64, 4) * 0.1)


@healthy
def wasserstein_gan():
    maker, critic = mlp(4, 2), mlp(2, 1)
    of_maker, of_critic = (torch.optim.RMSprop(m.parameters(), 1e-3) for m in (maker, critic))
    for step in range(120):
        made = maker(torch.randn(32, 4)).detach()
        update(of_critic, critic(made).mean() - critic(torch.randn(32, 2) + 2).mean())
        for weight in critic.parameters():
            weight.data.clamp_(-0.1, 0.1)
        if step % 5 == 4:
            update(of_maker, -critic(maker(torch.randn(32, 4))).mean())


@healthy
def heavy_tails():
    model, rule = mlp(8, 1), torch.randn(8, 1)
    optimizer, noise = torch.optim.Adam(model.parameters(), 1e-2), torch.distributions.StudentT(2.0)
    for x in torch.randn(260, 32, 8):
        update(optimizer, F.mse_loss(model(x), x @ rule + noise.sample((32, 1))))


@healthy
def a_second_task_on_another_scale():
    model = mlp(8, 4)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for step, x in enumerate(torch.randn(260, 32, 8)):
        scores = model(x)
        if step % 25:
            update(optimizer, F.cross_entropy(scores[:, :3], x[:, :3].argmax(1)))
        else:
            update(optimizer, F.mse_loss(scores[:, 3], 100 * x[:, 0]))


@healthy
def hard_rows_and_fresh_statistics():
    model = mlp(8, 4, nn.BatchNorm1d(32))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for x in torch.randn(30, 32, 8):
        labels = x[:, :4].argmax(1)
        with torch.no_grad():
            hard = F.cross_entropy(model(x), labels, reduction="none").topk(16).indices
        update(optimizer, F.cross_entropy(model(x[hard]), labels[hard]))
    with torch.no_grad():
        for x in torch.randn(4, 32, 8):
            model(x)
        F.cross_entropy(model.eval()(x), x[:, :4].argmax(1))


@healthy
def first_steps_at_a_high_rate():
    classify(0.3, lambda it: lr_scheduler.ExponentialLR(it, 0.98))


@healthy
def warm_up_and_a_decay_to_zero():
    classify(1e-2, lambda it: lr_scheduler.LambdaLR(it, lambda i: min(i / 40, (220 - i) / 180)))


@healthy
def restarts():
    classify(3e-2, lambda it: lr_scheduler.CosineAnnealingWarmRestarts(it, 48))


@healthy
def one_row_at_a_time():
    classify(0.03, rows=1, kind=torch.optim.SGD)


@healthy
def a_short_run_in_its_warm_up():
    classify(1e-3, lambda it: lr_scheduler.LambdaLR(it, lambda i: i / 1000), steps=12)


@healthy
def one_full_batch():
    model, (x, y) = mlp(8, 4), points(64, torch.randn(8, 4))
    optimizer = torch.optim.Adam(model.parameters(), 2e-2)
    for _ in range(220):
        update(optimizer, F.cross_entropy(model(x), y))


@healthy
def autoencoder():
    model, mixing = nn.Sequential(mlp(12, 3), mlp(3, 12)), torch.randn(3, 12)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for codes in torch.randn(210, 32, 3):
        update(optimizer, F.mse_loss(model(codes @ mixing), codes @ mixing))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(12, 16), nn.Parameter(torch.randn(10, 16))
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.head = nn.Linear(16, 12)

    def forward(self, ids):
        return self.head(self.layer(self.words(ids) + self.places))


def sentences():
    return (torch.arange(10) + torch.randint(11, (16, 1))) % 11 + 1


@healthy
def masked_language_model():
    optimizer = torch.optim.Adam((model := Encoder()).parameters(), 1e-2)
    for _ in range(30):
        ids, hidden = sentences(), torch.rand(16, 10) < 0.3
        scores = model(ids.masked_fill(hidden, 0)).flatten(0, 1)
        update(optimizer, F.cross_entropy(scores, ids.masked_fill(~hidden, -100).flatten()))


@healthy
def autoencoder_of_tokens():
    optimizer = torch.optim.Adam((model := Encoder()).parameters(), 1e-2)
    for _ in range(30):
        ids = sentences()
        update(optimizer, F.cross_entropy(model(ids).transpose(1, 2), ids))


@healthy
def frozen_backbone():
    model = nn.Sequential(mlp(8, 16, nn.BatchNorm1d(32), nn.Dropout()), nn.Linear(16, 4))
    optimizer, rule = torch.optim.Adam(model[1].parameters(), 3e-2), torch.randn(8, 4)
    for step in range(60):
        model.train()[0].eval()
        x, y = points(32, rule)
        update(optimizer, F.cross_entropy(model(x), y))
        if step % 20 == 0:
            with torch.no_grad():
                F.cross_entropy(model.eval()(x), y)


@healthy
def teacher():
    model, teacher = mlp(8, 4, nn.Dropout(0.1)), mlp(8, 4, nn.Dropout()).eval()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for x in torch.randn(60, 32, 8):
        with torch.no_grad():
            goal = teacher(x).softmax(-1)
        update(optimizer, F.kl_div(model(x).log_softmax(-1), goal, reduction="batchmean"))


@healthy
def contrastive():
    model, queue = mlp(8, 8, nn.BatchNorm1d(32)), collections.deque(maxlen=200)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for x in torch.randn(130, 16, 8):
        one, other = (F.normalize(model(x + torch.randn_like(x) / 9)) for _ in range(2))
        scores = one @ torch.cat([other, *list(queue)[-4:]]).T
        update(optimizer, F.cross_entropy(scores * 8, torch.arange(16)))
        queue.append(other.detach())


@healthy
def rare_class():
    model, rule = mlp(8, 2), F.normalize(torch.randn(8), dim=0)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for x in torch.randn(210, 32, 8):
        update(optimizer, F.cross_entropy(model(x), (x @ rule > 1.6).long()))


@healthy
def updates_by_hand():
    model, rule = mlp(8, 4), torch.randn(8, 4)
    for _ in range(60):
        x, y = points(32, rule)
        F.cross_entropy(model(x), y).backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 0.2 * weight.grad
        model.zero_grad()


@healthy
def converged_with_lbfgs():
    model, x = nn.Linear(4, 1), torch.randn(32, 4)
    optimizer = torch.optim.LBFGS(model.parameters())

    def closure():
        optimizer.zero_grad()
        (loss := F.mse_loss(model(x), x[:, :1])).backward()
        return loss

    for _ in range(26):
        optimizer.step(closure)


@healthy
def accuracy_on_the_batch_just_trained_on():
    model, rule = mlp(8, 4, nn.Dropout(0.1)), torch.randn(8, 4)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(12):
        x, y = points(32, rule)
        update(optimizer, F.cross_entropy(model(x), y))
        with torch.no_grad():
            (model(x).argmax(1) == y).float().mean()


@healthy
def adversarial_training():
    model, data = mlp(8, 4), torch.utils.data.TensorDataset(*points(640, torch.randn(8, 4)))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for x, y in torch.utils.data.DataLoader(data, 32):
        change = torch.zeros_like(x, requires_grad=True)
        for _ in range(4):
            optimizer.zero_grad()
            F.cross_entropy(model(x + change), y).backward()
            change.data += 0.02 * change.grad.sign()
        optimizer.step()


@healthy
def a_few_fixed_rows_beside_each_batch():
    model, (rows, labels) = mlp(8, 4), points(1024, torch.randn(8, 4))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for x, y in torch.utils.data.DataLoader(torch.utils.data.TensorDataset(rows, labels), 32):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        F.cross_entropy(model(rows[:8]), labels[:8]).backward()
        optimizer.step()


class AlwaysNoisy(nn.Linear):
    def forward(self, x):
        return super().forward(F.dropout(x, 0.1, training=True) + 0.01 * torch.randn_like(x))


@healthy
def noise_that_is_meant_for_validation_too():
    model, rule = AlwaysNoisy(8, 4), torch.randn(8, 4)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for step in range(30):
        x, y = points(32, rule)
        update(optimizer, F.cross_entropy(model.train()(x), y))
        if step % 10 == 9:
            x, y = points(32, rule)
            with torch.no_grad():
                F.cross_entropy(model.eval()(x), y)


def train_on(loss_of, steps, model=None):
    """`loss_of(model, step)` gives the loss of each step."""
    model = model or mlp(8, 4)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for step in range(steps):
        update(optimizer, loss_of(model, step))


def noisy_loss(model, rows, rule, **options):
    x, y = points(rows, rule)
    y[::4] = torch.randint_like(y[::4], 4)
    return F.cross_entropy(model(x), y, **options)


@healthy
def saliency_maps_between_epochs():
    model, rule = mlp(8, 4), torch.randn(8, 4)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(2):
        for _ in range(40):
            update(optimizer, noisy_loss(model, 32, rule))
        model(torch.randn(256, 8, requires_grad=True)).amax(1).sum().backward()


@healthy
def a_short_last_group_of_micro_batches():
    model, rule = mlp(8, 4), torch.randn(8, 4)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for group in ([8] * 29 + [1]) * 2 + [1] * 4:
        for _ in range(group):
            (noisy_loss(model, 64, rule) / group).backward()
        optimizer.step()
        optimizer.zero_grad()


@healthy
def a_sum_over_a_batch_that_grows():
    rule = torch.randn(8, 4)
    train_on(
        lambda model, at: noisy_loss(model, 16 if at < 200 else 768, rule, reduction="sum"), 400
    )


@healthy
def a_weight_on_the_loss_that_rises():
    rule = torch.randn(8, 4)
    train_on(lambda model, at: noisy_loss(model, 64, rule) * (1 + at**2 / 200), 140)


@healthy
def segmentation_whose_top_is_background():
    def loss_of(model, step):
        labels = torch.zeros(4, 24, 24).long()
        labels[:, 12:] = torch.rand(4, 12, 24) > 0.5
        return F.cross_entropy(model(labels[:, None] + torch.randn(4, 1, 24, 24) / 2), labels)

    train_on(loss_of, 300, nn.Conv2d(1, 2, 1))


@healthy
def a_rare_class_with_a_weight():
    def loss_of(model, step):
        x, weight = torch.randn(64, 8), torch.tensor(20.0)
        labels = (x[:, :1] + torch.randn(64, 1) > 2.5).float()
        return F.binary_cross_entropy_with_logits(model(x), labels, pos_weight=weight)

    train_on(loss_of, 300, mlp(8, 1))


@healthy
def a_rare_class_with_smoothed_labels():
    def loss_of(model, step):
        labels = (torch.rand(64) < 0.02).long()
        x = 3 * F.one_hot(labels, 8) + torch.randn(64, 8) / 100
        return F.cross_entropy(model(x), labels, label_smoothing=0.1)

    train_on(loss_of, 300, mlp(8, 2))


@healthy
def more_negatives_later_on():
    def loss_of(model, step):
        x = torch.randn(8 if step < 200 else 256, 8)
        first, second = (F.normalize(model(it)) for it in (x, x + 0.8 * torch.randn_like(x)))
        return F.cross_entropy(first @ second.T * 5, torch.arange(len(x)))

    train_on(loss_of, 400, mlp(8, 16))


@healthy
def a_decoder_that_shifts_its_labels_itself():
    class Translator(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.head = nn.Embedding(20, 8), nn.Linear(8, 20)

        def forward(self, source, labels):
            seen = self.words(F.pad(labels[:, :-1], (1, 0))).cumsum(1)
            scores = self.head(seen + self.words(source).mean(1, keepdim=True))
            return F.cross_entropy(scores.mT, labels)

    def loss_of(model, step):
        return model(torch.randint(1, 20, (8, 12)), torch.randint(1, 20, (8, 7)))

    train_on(loss_of, 12, Translator())


@healthy
def a_warm_up_by_hand_from_next_to_nothing():
    model, rule = mlp(8, 4), torch.randn(8, 4)
    optimizer = torch.optim.SGD(model.parameters())
    for step in range(30):
        optimizer.param_groups[0]["lr"] = 0.1 * (step / 1000) ** 3
        update(optimizer, noisy_loss(model, 32, rule))
